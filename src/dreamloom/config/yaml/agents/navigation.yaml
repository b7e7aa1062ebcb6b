# Predict the egocentric view after a given move, from data in NWM's layout, and plan toward a goal image.
recipe: navigation

conditioning: {type: nwm}
dataset:
  params: {context_size: 4, len_traj_pred: 8}

# An epoch is one round of these updates. The decoder trains only in the first round.
agent:
  autoencoder_updates: 500
  world_model_updates: 150
  catch_up: 1

stage_1:
  target: rae
  params: {encoder_name: facebook/dinov2-small, layer_share: 0.33, decoder_width: 128, decoder_depth: 2, noise_tau: 0.4}
  training:
    batch_size: 32
    scheduler: {warmup_epochs: 0.05, decay_end_epoch: 1}

stage_2:
  target: video_transformer
  params: {hidden_size: [128, 128], depth: [3, 0], context_noise: 0}

# One step from pure noise predicts the mean view, which the planner compares with the goal.
transport: {prediction: x, t_eps: 1.0, pure_noise_share: 0.9}
sampler: {num_steps: 1}

training:
  image_size: 56
  epochs: 10
  batch_size: 24
  ema_decay: 0.99
  clip_grad: 1.0
  log_interval: 50
  optimizer: {type: gmuon}
  scheduler: {type: linear, warmup_epochs: 0.1, decay_end_epoch: null, base_lr: 6.0e-3, final_lr: 2.0e-4}

# A plan is one move.
planner: {horizon: 1, samples: 128, elites: 10, iterations: 2}
features: {blocks: 2}

eval:
  horizon: 8
  long_horizon: 32
  windows: 64
  perceptual: true
  goals: 64
  eval_interval: null
