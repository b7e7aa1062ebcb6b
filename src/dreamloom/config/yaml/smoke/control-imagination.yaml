smoke: true
env: {steps: 600}
agent:
  warmup_steps: 200
  round_steps: 200
  autoencoder_updates: 40
  refit_rounds: [1]
  refit_updates: 10
  world_model_updates: 30
  policy_updates: 10
training: {batch_size: 16, log_interval: 10}
eval: {episodes: 2, noop_episodes: 1, heldout_steps: 100, max_episode_steps: 500}
offline:
  training: {epochs: 2}
