# Train a decoder for a frozen pretrained encoder on an image data set.
recipe: rae

stage_1:
  target: rae
  params: {encoder_name: facebook/dinov2-small, decoder_width: 192, decoder_depth: 2, noise_tau: 0.4}

new_decoder:
  stage_1:
    params: {decoder_overlap: 0.25}

# An epoch is a fixed number of updates, so a run takes the same time on any data set.
training:
  image_size: 56
  epochs: 16
  virtual_epoch_steps: 100
  batch_size: 32
  num_workers: 0
  compile: auto
  ema_decay: 0.99
  clip_grad: 1.0
  sample_every: 500
  optimizer: {type: gmuon}
  scheduler: {type: linear, warmup_epochs: 0.3, decay_end_epoch: null, base_lr: 4.0e-3, final_lr: 1.0e-4}

gan:
  optimizer: {lr: 1.0e-3, betas: [0.5, 0.9]}
  loss: {perceptual_weight: 0.1, lpips_start: 10, disc_weight: 0.75, disc_upd_start: 8, disc_start: 10}

features: {blocks: 2}
