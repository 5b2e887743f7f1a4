recipe: pixel
model:
  input_size: 8
  in_channels: 1
  stem_width: 4
  widths: [6, 6]
  blocks_per_level: 1
  resampling: resnet
  attention_sizes: [4]
  head_dim: 3
  norm_groups: 2
  output_norm_groups: 1
  dropout: 0.25
data:
  kind: digits
objective:
  kind: edm
preview_images: 3
train:
  steps: 3
  global_batch_size: 8
  precision: fp32
optimizer:
  name: sgd
  lr: 0.1
  max_grad_norm: 0
ema:
  decay: 0.5
  warmup: false
log:
  every: 1
  preview_every: 0
sample:
  steps: 2
