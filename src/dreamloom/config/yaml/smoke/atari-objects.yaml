smoke: true
env: {steps: 1000, num_envs: 4}
agent:
  warmup_steps: 400
  round_steps: 300
  autoencoder_updates: 40 # for another stage_1.target
  refit_updates: 10
  refit_rounds: [1]
  world_model_updates: 5
  policy_updates: 2
training: {log_interval: 10, batch_size: 128}
eval: {episodes: 2, noop_episodes: 1, heldout_steps: 100, windows: 4, max_episode_steps: 200}
offline:
  training: {epochs: 2}
