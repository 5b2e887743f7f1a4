# A small EDM UNet on Fashion-MNIST at 16×16, sized for a few minutes on a CPU.
# On Debian and Ubuntu, `apt install dataset-fashion-mnist` puts the data at this path.
recipe: pixel
output_dir: runs/pixel_fashion_mnist
seed: 0

model:
  input_size: 16
  in_channels: 1
  stem_width: 16
  widths: [16, 32, 64]
  blocks_per_level: 1
  attention_sizes: []
  norm_groups: 8

data:
  kind: idx
  path: /usr/share/datasets/fashion-mnist

objective:
  kind: edm

train:
  steps: 2500
  global_batch_size: 32

optimizer:
  name: adamw
  lr: 3e-3
  schedule: cosine
  warmup_steps: 50
  max_grad_norm: 1.0

ema:
  decay: 0.995

parallel:
  zero_stage: 0

log:
  every: 100
  preview_every: 2500
