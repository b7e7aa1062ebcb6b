# Learn an Atari game from pixels inside a world model, in minutes on a CPU.
recipe: atari

env:
  id: ALE/Boxing-v5
  steps: 100000
  num_envs: 10
  action_repeat: 4
  atari_protocol: true

agent:
  warmup_steps: 20000
  warmup_hold: 3
  round_steps: 5000
  autoencoder_updates: 1200
  refit_rounds: [4]
  refit_updates: 500
  world_model_updates: 600
  catch_up: 2
  policy_updates: 100
  horizon: 15
  gamma: 0.97
  return_lambda: 0.9
  value_weight: 0.5
  entropy_weight: 0.03
  clip_rewards: true

stage_1:
  target: small
  training:
    batch_size: 32
    scheduler: {type: linear, warmup_steps: 30, decay_end_epoch: 1, base_lr: 5.0e-3, final_lr: 5.0e-4}

stage_2:
  target: mlp
  params: {context_noise: 0.5, outcome_weight: 0.1}
  training:
    optimizer: {lr: 1.5e-3, weight_decay: 0.5}

policy:
  target: actor_critic
  training:
    optimizer: {lr: 5.0e-4}

# One step from pure noise gives the expected next latent, which suits a nearly deterministic game.
transport: {prediction: x, t_eps: 1.0, pure_noise_share: 0.5}
sampler: {num_steps: 1}
misc: {time_dist_shift_dim: 4096} # no time shift

training:
  image_size: 64
  batch_size: 256
  ema_decay: 0.99
  clip_grad: 1.0
  optimizer: {betas: [0.9, 0.99]}

eval:
  episodes: 32
  noop_episodes: 2
  eval_interval: null
