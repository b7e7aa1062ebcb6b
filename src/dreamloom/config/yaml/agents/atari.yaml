# Learn an Atari game from pixels inside a world model, in minutes on a CPU.
recipe: atari

env:
  id: ALE/Boxing-v5
  steps: 100000
  num_envs: 20
  action_repeat: 4
  atari_protocol: true

agent:
  algorithm: ppo
  warmup_steps: 10000
  longest_hold: 100
  round_steps: 5000
  refit_rounds: [4]
  world_model_updates: 40
  catch_up: 3
  recency: 1
  policy_updates: 224
  pool_size: 8192
  replayed_share: 0.2
  value_weight: 0.5
  entropy_weight: 0.015
  termination_penalty: 1
  horizon: 16
  gamma: 0.98
  return_lambda: 0.85
  clip_rewards: true
  life_ends: true

stage_1: {target: screen}

# An epoch is one round.
stage_2:
  target: screen
  training:
    batch_size: 192
    ema_decay: 0.94
    optimizer: {type: gmuon, momentum: 0.9, adamw_lr: 2.0e-3, weight_decay: 0.1}
    scheduler: {type: linear, warmup_epochs: 0, decay_end_epoch: 23, base_lr: 1.0e-2, final_lr: 1.5e-3}

policy:
  target: sprites
  training:
    batch_size: 1024
    ema_decay: 0.98
    optimizer: {type: gmuon, momentum: 0.7, adamw_lr: 1.5e-3, weight_decay: 0.05}
    scheduler: {type: linear, warmup_epochs: 0, decay_end_epoch: 19, base_lr: 5.0e-3, final_lr: 1.0e-3}

training:
  image_size: 210
  precision: fastest
  clip_grad: 1.0
  log_interval: 50
  optimizer: {betas: [0.9, 0.99], ns_coefficients_preset: THREE_STEPS}

eval:
  episodes: 16
  temperature: 0.4
  noop_episodes: 2
  eval_interval: null
  windows: 64

# Overrides when dataset.data_dir is set.
offline:
  agent: {recency: 0, refit_rounds: []}

# Without a world model, nothing tracks the sprites.
model_free: {recipe: atari-objects}
