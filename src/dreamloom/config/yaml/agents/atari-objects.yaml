# Learn an Atari game from its moving objects alone, or with other models than those of the recipe atari.
recipe: atari-objects

env:
  id: ALE/Boxing-v5
  steps: 100000
  num_envs: 10
  action_repeat: 4
  atari_protocol: true

agent:
  warmup_steps: 10000
  longest_hold: 100
  round_steps: 5000
  refit_rounds: [4]
  world_model_updates: 80
  catch_up: 3
  recency: 1
  policy_updates: 20
  horizon: 16
  gamma: 0.98
  return_lambda: 0.85
  value_weight: 0.5
  entropy_weight: 0.035
  normalize_returns: true
  clip_rewards: true
  life_ends: true

stage_1: {target: objects}

# An epoch is one round.
stage_2:
  target: objects
  training:
    ema_decay: 0.94
    optimizer: {type: gmuon, momentum: 0.9, adamw_lr: 2.0e-3, weight_decay: 0.3}
    scheduler: {type: linear, warmup_epochs: 0, decay_end_epoch: 23, base_lr: 1.0e-2, final_lr: 1.5e-3}

policy:
  target: actor_critic
  params: {frames: 4}
  training:
    batch_size: 256
    ema_decay: 0.95
    optimizer: {type: gmuon, momentum: 0.7, adamw_lr: 1.5e-3}
    scheduler: {type: linear, warmup_epochs: 0, decay_end_epoch: 19, base_lr: 6.0e-3, final_lr: 1.5e-3}

training:
  image_size: 210
  precision: fastest
  batch_size: 512
  clip_grad: 1.0
  log_interval: 20
  optimizer: {betas: [0.9, 0.99]}

eval:
  episodes: 16
  temperature: 0.4
  noop_episodes: 2
  eval_interval: null

# Overrides for agent.model_free=true, which makes many small updates.
model_free:
  agent: {horizon: 15, refit_rounds: []}
  policy:
    training:
      ema_decay: 0.98
      optimizer: {type: adamw, lr: 8.0e-4, momentum: 0.95, adamw_lr: null}
      scheduler: null
  training: {image_size: 64, precision: auto}

# Overrides when dataset.data_dir is set.
offline:
  agent: {recency: 0, refit_rounds: []}
