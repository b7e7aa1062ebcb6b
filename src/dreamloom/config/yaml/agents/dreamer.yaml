# A DreamerV3 agent for any environment with a camera, on a GPU, where each whole update is one CUDA graph.
recipe: dreamer

env: {id: ALE/Boxing-v5, steps: 50000, num_envs: 4}

agent:
  algorithm: dreamer
  warmup_steps: 1024
  round_steps: 256
  replay_ratio: 256
  recency: 1
  gamma: 0.99
  entropy_weight: 1.0e-3

stage_1: {target: ""}
stage_2:
  target: rssm
  params: {size: 15m, length: 32}
  training: {clip_grad: 1000.0}

training:
  image_size: 64
  batch_size: 32
  ema_decay: 0.98 # The critic is pulled toward its EMA, and the EMAs are evaluated and exported.
  compile: auto
  cuda_graphs: auto
  log_interval: 200
  checkpoint_seconds: 300 # A checkpoint has 16 bytes for each parameter, and the GPU waits while it is written.
  optimizer: {lr: 3.0e-4, betas: [0.9, 0.999]}

eval: {episodes: 10, noop_episodes: 2, heldout_steps: 1000, max_episode_steps: 27000, eval_interval: null}

# Overrides for an Atari game: the protocol of Atari 100k.
with_atari:
  env: {steps: 100000, num_envs: 8, action_repeat: 4, atari_protocol: true}
  agent: {replay_ratio: 128, life_ends: true}
  eval: {episodes: 100}

# Overrides when dataset.data_dir is set. An epoch is one round of updates.
offline:
  training: {epochs: 20}
  agent: {world_model_updates: 500, recency: 0}

# Overrides for an environment, and for recordings that have actions and rewards.
with_rewards:
  policy:
    target: dreamer
    training: {clip_grad: 100.0}
