smoke: true
env: {steps: 1000, num_envs: 4}
agent:
  warmup_steps: 400
  round_steps: 300
  refit_rounds: [1]
  world_model_updates: 5
  policy_updates: 4
  pool_size: 1024
training: {log_interval: 10}
eval: {episodes: 2, noop_episodes: 1, heldout_steps: 100, windows: 4, max_episode_steps: 200}
offline:
  training: {epochs: 2}
