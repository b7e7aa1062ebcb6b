# The recipe atari-full with larger networks and batches, on one GPU.
recipe: atari-full

agent: {world_model_updates: 250, policy_updates: 256, pool_size: 65536}

stage_2:
  params: {width: 256, depth: 4, crowd: 64} # No frame is that crowded, so batches never shrink.
  training:
    batch_size: 512
    ema_decay: 0.98
    scheduler: {base_lr: 6.0e-3, final_lr: 9.0e-4}

policy:
  params: {width: 384, sprite_width: 128}
  training:
    batch_size: 8192

training: {device: cuda, precision: bf16}

model_free: {recipe: atari-objects-gpu}
