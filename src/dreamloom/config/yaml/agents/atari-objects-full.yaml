# The recipe atari-objects with about four times the training.
recipe: atari-objects

agent:
  round_steps: 3000
  refit_rounds: [6, 15]
  world_model_updates: 150
  policy_updates: 70

stage_2:
  training:
    scheduler: {decay_end_epoch: 35}

policy:
  training:
    scheduler: {decay_end_epoch: 31}

eval: {episodes: 32}
