# DIAMOND at its published size: a diffusion model of pixels, and an actor-critic trained on its frames. For a GPU.
recipe: diamond

env: {id: ALE/Breakout-v5, steps: 100000}

agent:
  warmup_steps: 5000
  round_steps: 100
  world_model_updates: 400
  catch_up: 25
  policy_updates: 400
  recency: 3
  continuous_gradient: reinforce

stage_1: {target: ""}
stage_2:
  target: diamond
  training:
    clip_grad: 1.0
    optimizer: {weight_decay: 0.01}

sampler: {num_steps: 3}

training:
  image_size: 64
  batch_size: 32
  ema_decay: 0.0
  precision: fastest
  checkpoint_seconds: 300
  optimizer: {betas: [0.9, 0.999]}
  scheduler: {type: linear, warmup_steps: 100, base_lr: 1.0e-4, final_lr: 1.0e-4}

planner: {horizon: 8, samples: 16, elites: 4}
features: {blocks: 2}

eval: {episodes: 16, noop_episodes: 2, horizon: 8, windows: 64, eval_interval: null}

# Overrides for an Atari game: the protocol of Atari 100k, and rewards clipped to their sign.
with_atari:
  env: {action_repeat: 4, atari_protocol: true}
  agent: {clip_rewards: true, life_ends: true, normalize_returns: false}
  stage_2:
    params: {reward_signs: true}

# Overrides when dataset.data_dir is set. An epoch is one round of updates.
offline:
  training: {epochs: 250}
  agent: {catch_up: 1, recency: 0}

# Overrides for an environment, and for recordings that have actions and rewards.
with_rewards:
  policy:
    target: diamond
    training: {clip_grad: 100.0}
