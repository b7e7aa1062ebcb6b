# Learn an Atari game from pixels inside a world model, in minutes on a CPU.
recipe: atari

env:
  id: ALE/Boxing-v5
  steps: 100000
  num_envs: 10
  action_repeat: 4
  atari_protocol: true

agent:
  warmup_steps: 10000
  warmup_hold: 3
  round_steps: 3750
  autoencoder_updates: 1200
  refit_rounds: [5]
  refit_updates: 500
  world_model_updates: 400
  catch_up: 2
  recency: 2
  policy_updates: 13
  horizon: 10
  gamma: 0.97
  return_lambda: 0.9
  value_weight: 0.5
  entropy_weight: 0.06

stage_1:
  target: small
  params: {whitening: 0.2}
  training:
    batch_size: 32
    scheduler: {type: linear, warmup_steps: 30, decay_end_epoch: 1, base_lr: 5.0e-3, final_lr: 5.0e-4}

stage_2:
  target: mlp
  params: {width: 512, context_noise: 0.3, outcome_weight: 0.1}
  training:
    optimizer: {weight_decay: 0.5}
    # A falling rate also weakens the weight decay, as the data grows. An epoch is a round.
    scheduler: {type: linear, warmup_epochs: 0, decay_end_epoch: 27, base_lr: 1.8e-3, final_lr: 5.0e-4}

policy:
  target: actor_critic
  training:
    batch_size: 1024
    ema_decay: 0.96
    optimizer: {type: gmuon, momentum: 0.7, adamw_lr: 1.5e-3}
    scheduler: {type: linear, warmup_epochs: 0, decay_end_epoch: 25, base_lr: 1.2e-2, final_lr: 4.0e-3}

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

# Laid over the above with agent.model_free=true, whose updates are many and small.
model_free:
  agent: {horizon: 15}
  policy:
    training:
      ema_decay: 0.98
      optimizer: {type: adamw, lr: 8.0e-4, momentum: 0.95, adamw_lr: null}
      scheduler: null

# Laid over the above when dataset.data_dir is set.
offline:
  agent: {recency: 0, refit_rounds: [], uncertainty_penalty: 0.5}
  stage_2:
    params: {ensemble: 3}
