# Clone a policy from recorded actions, and train a world model of the same recordings.
recipe: video

agent:
  algorithm: cloning
  gamma: 0.95

policy:
  target: flow
  params: {frames: 1, width: 256}
  training:
    batch_size: 32
    ema_decay: 0.98
    optimizer: {type: gmuon, lr: 4.0e-3, weight_decay: 0.1}
    scheduler: {type: linear, warmup_epochs: 0.2, decay_end_epoch: null, base_lr: 4.0e-3, final_lr: 4.0e-4}

# Overrides when the recordings have a camera. With under 25,000 steps, a round has fewer updates than these.
with_cameras:
  agent: {policy_updates: 2000}
  policy:
    target: visuomotor
    training:
      ema_decay: 0.99
      optimizer: {lr: 6.0e-3, ns_coefficients_preset: THREE_STEPS}
      scheduler: {base_lr: 6.0e-3, final_lr: 2.0e-4}
  training: {precision: fastest, cuda_graphs: auto}

# Overrides when the recordings have no camera.
without_cameras:
  agent: {world_model_updates: 1000, policy_updates: 400, improvement_start: 6}
  stage_1: {target: small}
  stage_2:
    target: mlp
    params: {context: 2, width: 192, depth: 3, head_width: 96, context_noise: 0.02, ensemble: 3}
    training: {batch_size: 256}
  policy:
    params: {frames: 2}
    training: {batch_size: 192}
  transport: {prediction: x, t_eps: 1.0, pure_noise_share: 0.5}
  sampler: {num_steps: 1}
  misc: {time_dist_shift_dim: 4096} # no time shift
