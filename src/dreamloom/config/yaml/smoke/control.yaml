smoke: true
env: {steps: 600}
agent:
  warmup_steps: 200
  round_steps: 200
  autoencoder_updates: 40 # for another stage_2.target
  world_model_updates: 15
  policy_updates: 10
  catch_up: 2
training: {batch_size: 16, log_interval: 10}
eval: {episodes: 2, noop_episodes: 1, heldout_steps: 100, max_episode_steps: 500}
