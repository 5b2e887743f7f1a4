recipe: lora
lora:
  rank: 3
  alpha: 5
data:
  kind: digits
prompt_dropout: 0.25
train:
  steps: 3
  global_batch_size: 8
  routing_group_size: 2
  micro_batch_size: 2
  activation_checkpointing: true
  precision: fp32
optimizer:
  name: sgd
  lr: 0.2
  max_grad_norm: 0
ema:
  decay: 0.5
  warmup: false
log:
  every: 1
  preview_every: 0
sample:
  steps: 2
