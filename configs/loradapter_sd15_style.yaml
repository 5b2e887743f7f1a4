# LoRAdapter's sd15-style-cross-160-h, for training and for `moediff import`.
recipe: conditional_lora
output_dir: runs/loradapter_sd15_style
seed: 42

base:
  path: stable-diffusion-v1-5/stable-diffusion-v1-5

adapters:
  style:
    encoder: {kind: vision, path: laion/CLIP-ViT-H-14-laion2B-s32B-b79K, output: projected}
    mapper: vector
    mode: only_cross
    rank: 160
    c_dim: 1024
    optimize: true

data:
  kind: captioned_folder
  path: data/images

train:
  epochs: 100
  global_batch_size: 8
  tf32: true

optimizer:
  lr: 1e-4
  weight_decay: 0.01
  max_grad_norm: 0

ema:
  enabled: false

validation:
  samples: 1
  every: 1000

checkpoint:
  every: 1000

log:
  preview_every: 1000
  tensorboard: true

preview:
  count: 1

sample:
  guidance: 7.5
  batch_size: 4
  weights: live
