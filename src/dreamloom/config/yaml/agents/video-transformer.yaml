# Learn a generative world model of recordings: a flow transformer over a pretrained encoder's tokens.
recipe: video-transformer

# An epoch is one round of these updates. The decoder trains only in the first round.
agent:
  autoencoder_updates: 800
  world_model_updates: 200
  catch_up: 1

stage_1:
  target: rae
  params:
    encoder_name: facebook/dinov2-small
    layer_share: 0.33 # Early blocks are local: their tokens change only where the image does.
    pooled_variance: true
    decoder_width: 128
    decoder_depth: 2
    noise_tau: 0.4
  training:
    batch_size: 16
    scheduler: {warmup_epochs: 0.03, decay_end_epoch: 1}

stage_2:
  target: video_transformer
  params: {hidden_size: [128, 128], depth: [3, 1]}

# One step from pure noise predicts the mean next frame. More steps give a sharper sample with lower PSNR.
transport: {prediction: x, t_eps: 1.0, pure_noise_share: 0.75}
sampler: {num_steps: 1}

training:
  image_size: 70
  epochs: 10
  batch_size: 8
  ema_decay: 0.99
  clip_grad: 1.0
  log_interval: 50
  optimizer: {type: gmuon}
  scheduler: {type: linear, warmup_epochs: 0.2, decay_end_epoch: null, base_lr: 6.0e-3, final_lr: 2.0e-4}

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

# Overrides when the recordings hold only vectors.
without_cameras:
  stage_1: {target: small}

# Overrides when the recordings have actions and rewards: a policy then trains in imagination.
with_rewards:
  agent: {policy_updates: 15, horizon: 6, gamma: 0.95, value_weight: 0.5, entropy_weight: 0.02}
  policy:
    target: actor_critic
    params: {frames: 2, width: 128}
    training:
      batch_size: 16
      ema_decay: 0.9
      optimizer: {type: adamw, lr: 1.0e-3}
      scheduler: null
