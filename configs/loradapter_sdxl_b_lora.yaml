# LoRAdapter's sdxl_b-lora_256, for training and for `moediff import`.
recipe: conditional_lora
output_dir: runs/loradapter_sdxl_b_lora
seed: 42

base:
  path: stabilityai/stable-diffusion-xl-base-1.0

adapters:
  style:
    encoder: {kind: vision, path: laion/CLIP-ViT-H-14-laion2B-s32B-b79K, output: projected}
    mapper: vector
    mode: b-lora
    rank: 256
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
  guidance: 10
  batch_size: 4
  weights: live
