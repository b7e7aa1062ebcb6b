smoke: true
training:
  compile: false
  epochs: 3
  virtual_epoch_steps: 8
  batch_size: 8
  global_batch_size: null
  log_interval: 4
  sample_every: 16
  keep_interval_checkpoints: false
sampler: {num_steps: 4}
gan:
  loss: {lpips_start: 1, disc_upd_start: 1, disc_start: 2}
eval: {num_samples: 32}
