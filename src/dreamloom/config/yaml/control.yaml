# Learn any Gymnasium environment with a world model and soft actor-critic, from vectors or from pixels.
recipe: control

env:
  id: Pendulum-v1
  steps: 15000
  num_envs: 4

agent:
  algorithm: off_policy
  warmup_steps: 2000
  longest_hold: 16
  round_steps: 256
  world_model_updates: 32
  policy_updates: 128
  catch_up: 6
  horizon: 5
  gamma: 0.99
  expansion_steps: 2
  exploration_bonus: 0.1

stage_2:
  target: joint
  training:
    batch_size: 128
    ema_decay: 0.9
    clip_grad: 5.0
    lr_halving_steps: 4000
    optimizer: {type: gmuon, lr: 8.0e-3, weight_decay: 0.02}

policy:
  target: soft_actor_critic
  training:
    batch_size: 128
    ema_decay: 0.96
    lr_halving_steps: 20000
    optimizer: {lr: 2.0e-3, weight_decay: 0.01}

training:
  image_size: 64
  log_interval: 256
  optimizer: {betas: [0.9, 0.99]}

eval:
  episodes: 32
  deterministic: true
  max_episode_steps: 10000
  eval_interval: null

# Overrides when the observation has an image.
with_cameras:
  env: {steps: 25000}
  agent: {pool_size: 3072, world_model_updates: 48, catch_up: 10}
  stage_2:
    params: {width: 256, memory: 0, code: 48, steps: 6, temperature: 0.5, code_noise: 0.07, target_gradient: 1.0}
    training:
      batch_size: 12
      optimizer: {lr: 4.0e-3}
      lr_halving_steps: 8000
  eval: {episodes: 10, noop_episodes: 5, heldout_steps: 1000}
