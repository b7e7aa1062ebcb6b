# Class-conditional ImageNet at 256 pixels, at RAEv2's published size. It needs many GPUs, and has not been trained here.
#   torchrun --nproc-per-node 8 -m dreamloom train configs/imagenet-256.yaml dataset.data_dir=PATH --out runs/imagenet
recipe: generate
inherit: false

stage_1:
  params:
    encoder_name: dinov3mls-vit-l16[layers=11.13.15.17.19.21.23]
    resolution: 256
    decoder_width: 1152
    decoder_depth: 28
    decoder_heads: 16
    decoder_mlp_width: 4096
  training:
    epochs: 16
    global_batch_size: 512
    ema_decay: 0.9978
    optimizer: {type: adamw}
    scheduler: {type: cosine, warmup_epochs: 1, warmup_from_zero: true, decay_end_epoch: 16}

stage_2:
  params: {hidden_size: [1440, 2048], depth: [28, 2], num_heads: [20, 16], base_model_depth: 8}

conditioning: {type: label}
guidance:
  ig: {scale: 1.78, t_min: 0.1}

training:
  epochs: 80
  global_batch_size: 1024
  grad_accum_steps: 4
  clip_grad: 1.0
  checkpoint_interval: 1
  checkpoint_seconds: 1800
  optimizer: {type: gmuon}
  scheduler: {type: linear, warmup_epochs: 25, warmup_from_zero: false, decay_end_epoch: 50}

eval: {num_samples: 50000}
