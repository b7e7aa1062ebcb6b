# A small DIAMOND, which learns a playable simulator in half an hour on a CPU.
recipe: diamond

env: {steps: 20000, num_envs: 4}

agent:
  warmup_steps: 11000
  warmup_hold: 4
  round_steps: 1000
  world_model_updates: 600
  catch_up: 1
  policy_updates: 10
  recency: 0
  horizon: 8

stage_2:
  params:
    channels: [64, 96]
    depth: 1
    condition: 128
    patch: 4
    copies: true
    offset_noise: 0.05
    log_sigma_mean: 0.3
    sigmas: [20.0, 0.3] # From a lower level, the denoiser takes the mean of the noise for a grey frame.
    start_noise: 6.0
    denoised_steps: 3
    outcome_channels: [16, 32]
    outcome_patch: 8
    outcome_width: 128
    outcome_steps: 6
  training:
    batch_size: 8
    ema_decay: 0.995
    optimizer: {type: gmuon, weight_decay: 0.05, ns_coefficients_preset: THREE_STEPS}
    scheduler: {warmup_steps: 50, decay_end_epoch: null, base_lr: 3.0e-3, final_lr: 1.0e-4}

training: {epochs: 10, checkpoint_seconds: 45}

eval: {episodes: 4, noop_episodes: 1}

offline:
  training: {epochs: 10}

with_rewards:
  policy:
    params: {channels: [16, 16, 32, 32], width: 128}
    training:
      batch_size: 16
      scheduler: {warmup_steps: 10, base_lr: 5.0e-4, final_lr: 5.0e-4}
