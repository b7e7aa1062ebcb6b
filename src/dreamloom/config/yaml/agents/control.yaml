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
  reward_ends_hold: true
  round_steps: 256
  world_model_updates: 32
  policy_updates: 128
  catch_up: 6
  horizon: 5
  gamma: 0.99
  expansion_steps: 1
  spread_halving_steps: 20000
  huber_delta: 100.0
  exploration_bonus: 0.1

# For a stage_2.target that reads latents. The joint model has an encoder of its own.
stage_1:
  target: small
  training:
    scheduler: {type: linear, warmup_steps: 30, decay_end_epoch: 1, base_lr: 5.0e-3, final_lr: 5.0e-4}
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
  params: {width: 256}
  training:
    batch_size: 256
    ema_decay: 0.96
    lr_halving_steps: 20000
    optimizer: {lr: 2.0e-3, weight_decay: 0.01}

training:
  image_size: 64
  precision: fastest
  cuda_graphs: auto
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
  agent:
    world_model_updates: 48
    policy_updates: 256
    catch_up: 10
    pool_size: 6144
    pessimism: 0.5
    spread_halving_steps: null
    huber_delta: 3.0
    expansion_steps: 0 # The actor would exploit the errors of imagined codes.
  stage_2:
    params:
      width: 256
      memory: 0
      code: 48
      steps: 6
      shift: 2
      reconstruction_weight: 0.5
      temperature: 0.5
      code_noise: 0.07
      target_gradient: 1.0
    training:
      batch_size: 12
      ema_decay: 0.99 # The critics read this average's codes, which must not drift much in a round.
      optimizer: {lr: 4.0e-3}
      lr_halving_steps: 8000
  policy:
    params: {actor_width: 256}
    training:
      optimizer: {lr: 1.0e-3}
  training: {precision: auto}
  eval: {episodes: 10, noop_episodes: 10, heldout_steps: 1000}

# Recorded episodes need a model that measures its uncertainty, and a model-free agent needs an on-policy actor-critic.
offline: {recipe: control-imagination}
model_free: {recipe: control-imagination}
