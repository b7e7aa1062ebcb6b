# Learn an environment or recorded episodes inside a flow world model, with an actor-critic trained in imagination.
recipe: control-imagination

env:
  id: Pendulum-v1
  steps: 15000
  num_envs: 4

agent:
  warmup_steps: 1000
  warmup_hold: 2
  round_steps: 500
  world_model_updates: 150
  catch_up: 4
  recency: 0.5
  policy_updates: 40
  horizon: 15
  gamma: 0.985
  return_lambda: 0.95
  value_weight: 0.5
  entropy_weight: 0.02
  normalize_returns: true
  continuous_gradient: dynamics

stage_1:
  target: small
  training:
    batch_size: 32
    scheduler: {type: linear, warmup_steps: 30, decay_end_epoch: 1, base_lr: 5.0e-3, final_lr: 5.0e-4}

stage_2:
  target: mlp
  params: {context: 2, width: 128, head_width: 96, head_depth: 2, context_noise: 0.05}
  training:
    batch_size: 256
    optimizer: {lr: 3.0e-3, weight_decay: 0.02}

policy:
  target: actor_critic
  params: {frames: 2, width: 128}
  training:
    batch_size: 128
    ema_decay: 0.95
    optimizer: {lr: 1.0e-3}

# Several denoising steps, so that stochastic transitions are sampled instead of averaged.
transport: {prediction: x, t_eps: 0.3, pure_noise_share: 0.2}
sampler: {num_steps: 8}
misc: {time_dist_shift_dim: 4096} # no time shift

training:
  image_size: 64
  ema_decay: 0.99
  clip_grad: 1.0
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
    warmup_steps: 3000
    round_steps: 1000
    early_share: 0.3
    autoencoder_updates: 1000
    refit_rounds: [7]
    refit_updates: 300
    world_model_updates: 300
    catch_up: 3
    policy_updates: 60
    entropy_weight: 0.025
  stage_2:
    params: {context: 3, width: 256, head_width: 192, head_depth: 1, context_noise: 0.05}
    training:
      optimizer: {lr: 1.5e-3, weight_decay: 0.1}
  policy:
    params: {frames: 3}
  sampler: {num_steps: 3}
  transport: {t_eps: 1.0, pure_noise_share: 0.33}
  eval: {episodes: 10, noop_episodes: 10, heldout_steps: 1000}

# Overrides when dataset.data_dir is set. They apply last.
offline:
  training: {epochs: 12}
  agent: {world_model_updates: 300, policy_updates: 80, recency: 0, refit_rounds: [], uncertainty_penalty: 0.5}
  stage_2:
    params: {ensemble: 3}
