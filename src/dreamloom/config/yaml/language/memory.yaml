# Give a frozen language model a latent memory, on questions or in dialogues.
recipe: memory

reasoner: {model_name: HuggingFaceTB/SmolLM2-135M-Instruct}

task:
  target: reasoning_gym
  params: {name: word_sequence_reversal, options: {max_words: 4}}

memory: {supervised_updates: 240, grpo_updates: 0, trigger_updates: 0, mid_reply_rate: 0.9}

# Batch sizes count problems. GRPO runs grpo.group_size episodes of each.
weaver:
  target: kv_weaver
  training:
    batch_size: 8
    scheduler: {base_lr: 2.0e-3, final_lr: 4.0e-5}

# MemGen's schedule, for every weaver.target but kv_weaver.
other_weavers:
  memory: {supervised_updates: 220, trigger_updates: 16, mid_reply_rate: 0.1}
  weaver:
    training:
      scheduler: {base_lr: 5.0e-3, final_lr: 1.0e-4}

grpo:
  training:
    batch_size: 2
    scheduler: {base_lr: 3.0e-4, final_lr: 3.0e-5}

trigger:
  target: trigger
  training:
    batch_size: 2
    scheduler: {base_lr: 3.0e-3, final_lr: 1.0e-3}

# Each stage is one epoch long.
training:
  epochs: 1
  ema_decay: 0.0
  clip_grad: 1.0
  log_interval: 2
  scheduler: {type: linear, warmup_epochs: 0.05, decay_end_epoch: null}

eval: {num_samples: 200, episodes: 100, batch_size: 50}
