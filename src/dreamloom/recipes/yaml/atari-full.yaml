# The recipe atari with more training, for half an hour on two cores.
recipe: atari

agent: {world_model_updates: 160, policy_updates: 40}
