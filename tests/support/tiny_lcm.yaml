recipe: lcm
data:
  kind: digits
lcm:
  guidance: 3
  grid_steps: 10
train:
  steps: 3
  global_batch_size: 16
  precision: fp32
optimizer:
  name: sgd
  lr: 0.2
  max_grad_norm: 1
ema:
  decay: 0.5
  warmup: false
log:
  every: 1
  preview_every: 0
