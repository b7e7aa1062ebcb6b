# Generate images from labels, from text or unconditionally. Stage 1 trains first, unless stage_1.ckpt is set.
recipe: generate

stage_1:
  target: rae
  params: {encoder_name: facebook/dinov2-small, decoder_width: 192, decoder_depth: 2, noise_tau: 0.4}
  training: {epochs: 12, batch_size: 32}

new_decoder:
  stage_1:
    params: {decoder_overlap: 0.25}

stage_2:
  target: transformer
  params: {hidden_size: [192, 192], depth: [3, 1], num_heads: [4, 4], base_model_depth: 1}

conditioning:
  arch: {num_t_tokens: 1, num_c_tokens: 1}

guidance:
  cfg: {scale: 2.0}
  ig: {scale: 1.2, t_min: 0.1}

sampler: {num_steps: 16}
distill:
  training: {epochs: 4, scheduler: {base_lr: 2.0e-3}}
repa: {repa_layer_depth: 1}
misc: {num_classes: null, time_dist_shift_base: 768}

# An epoch is a fixed number of updates, so a run takes the same time on any data set.
training:
  image_size: 56
  epochs: 10
  virtual_epoch_steps: 100
  batch_size: 64
  num_workers: 0
  compile: auto
  ema_decay: 0.99
  clip_grad: 1.0
  sample_every: 500
  optimizer: {type: gmuon}
  scheduler: {type: linear, warmup_epochs: 0.3, decay_end_epoch: null, base_lr: 4.0e-3, final_lr: 1.0e-4}

gan:
  loss: {perceptual_weight: 0.1, lpips_start: 11, disc_weight: 0}

features: {blocks: 2}
