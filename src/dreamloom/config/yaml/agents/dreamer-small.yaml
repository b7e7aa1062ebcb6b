# The recipe dreamer with small networks and batches, to try it on a CPU.
recipe: dreamer

agent: {replay_ratio: 25.6}

stage_2:
  params: {size: 3m, length: 16}
  training:
    optimizer: {lr: 8.0e-4}

training: {batch_size: 16, precision: fastest, checkpoint_seconds: 45}

with_atari:
  agent: {replay_ratio: 25.6}
  eval: {episodes: 16}

offline:
  training: {epochs: 6}
