smoke: true
env: {steps: 264}
agent: {warmup_steps: 200, round_steps: 32, replay_ratio: 2, horizon: 3}
stage_2:
  params: {length: 8}
training: {compile: false, batch_size: 2, log_interval: 4}
eval: {episodes: 1, noop_episodes: 1, max_episode_steps: 50, heldout_steps: 40, horizon: 2, windows: 4}
offline:
  training: {epochs: 2}
  agent: {world_model_updates: 3}
