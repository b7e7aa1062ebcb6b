# Learn a world model from recordings: videos, robot data sets, or other programs' episodes.
recipe: video

# An epoch is one round of these updates.
agent: {world_model_updates: 150, catch_up: 1}

stage_1: {target: ""}
stage_2: {target: warp}

training:
  image_size: 128
  epochs: 10
  batch_size: 18
  ema_decay: 0.99
  clip_grad: 1.0
  compile: auto
  log_interval: 50
  optimizer: {type: gmuon, weight_decay: 0.1}
  scheduler: {type: linear, warmup_epochs: 0.2, decay_end_epoch: null, base_lr: 4.0e-3, final_lr: 1.0e-4}

planner: {horizon: 8, samples: 64, elites: 8}
features: {blocks: 2}

eval:
  horizon: 8
  long_horizon: 32
  windows: 64
  perceptual: true
  episodes: 8
  deterministic: true
  eval_interval: null

# The warp model needs a camera.
without_cameras: {recipe: video-transformer}

# Overrides when the recordings have actions and rewards: a policy then trains in imagination.
with_rewards:
  agent: {policy_updates: 40, horizon: 8, gamma: 0.95, value_weight: 0.5, entropy_weight: 0.02}
  policy:
    target: actor_critic
    params: {frames: 1, width: 128}
    training:
      batch_size: 64
      ema_decay: 0.9
      optimizer: {type: adamw, lr: 1.0e-3, weight_decay: 0.0}
      scheduler: null
