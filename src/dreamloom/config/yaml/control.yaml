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
  world_model_updates: 64
  policy_updates: 256
  catch_up: 8
  horizon: 5
  gamma: 0.99
  expansion_steps: 2
  exploration_bonus: 1.0

stage_2:
  target: joint
  training:
    batch_size: 64
    ema_decay: 0.95
    clip_grad: 5.0
    lr_halving_steps: 10000
    optimizer: {type: gmuon, lr: 5.0e-3, weight_decay: 0.02}

policy:
  target: soft_actor_critic
  training:
    batch_size: 128
    ema_decay: 0.98
    lr_halving_steps: 50000
    optimizer: {lr: 1.0e-3, weight_decay: 0.01}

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
  agent: {pool_size: 4096, world_model_updates: 96}
  stage_2:
    params: {memory: 0, width: 256}
    training:
      batch_size: 16
      optimizer: {lr: 2.0e-3}
  eval: {episodes: 10, noop_episodes: 2, heldout_steps: 1000}
