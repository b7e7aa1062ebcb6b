smoke: true
env: {steps: 240}
agent: {warmup_steps: 200, round_steps: 40, world_model_updates: 3, catch_up: 1, horizon: 3}
stage_2:
  training: {batch_size: 2}
sampler: {num_steps: 1}
training: {log_interval: 3}
eval: {episodes: 1, noop_episodes: 1, max_episode_steps: 50, heldout_steps: 40, horizon: 2, windows: 4}
offline:
  training: {epochs: 2}
with_rewards:
  agent: {policy_updates: 2}
  policy:
    training: {batch_size: 2}
