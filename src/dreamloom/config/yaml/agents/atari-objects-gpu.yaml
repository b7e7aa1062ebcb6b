# The recipe atari-objects-full with larger networks and batches, compiled into CUDA graphs on one GPU.
recipe: atari-objects-full

agent: {world_model_updates: 500, policy_updates: 120}

stage_1:
  params: {slots: 24}

stage_2:
  params: {width: 1024, depth: 4}
  training:
    batch_size: 1024
    ema_decay: 0.98
    scheduler: {base_lr: 4.0e-3, final_lr: 6.0e-4}

policy:
  params: {width: 512}
  training:
    batch_size: 4096
    scheduler: {base_lr: 4.0e-3, final_lr: 1.0e-3}

training: {device: cuda, precision: bf16, cuda_graphs: true}
