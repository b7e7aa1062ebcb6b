smoke: true
agent: {world_model_updates: 4, policy_updates: 2}
training: {compile: false, epochs: 2, batch_size: 4, image_size: 28, log_interval: 4}
eval: {windows: 8, long_horizon: 16, episodes: 2, noop_episodes: 1, max_episode_steps: 200}
