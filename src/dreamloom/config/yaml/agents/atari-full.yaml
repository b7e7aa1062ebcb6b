# The recipe atari with more training and the benchmark's evaluation.
recipe: atari

agent:
  round_steps: 3000
  refit_rounds: [6, 16]
  world_model_updates: 68
  policy_updates: 192

stage_2:
  training:
    scheduler: {decay_end_epoch: 37}

policy:
  training:
    scheduler: {decay_end_epoch: 31}

eval: {episodes: 100, random_episodes: 8}

model_free: {recipe: atari-objects-full}
