# LoRAdapter's sd15-hed-128-only-res, for training and for `moediff import`.
recipe: conditional_lora
output_dir: runs/loradapter_sd15_hed
seed: 42

base:
  path: stable-diffusion-v1-5/stable-diffusion-v1-5

adapters:
  struct:
    encoder: {kind: hed}
    mapper: pyramid
    mode: only_res_conv
    rank: 128
    c_dim: 128
    cfg: false
    optimize: true

data:
  kind: captioned_folder
  path: data/images

train:
  epochs: 10
  global_batch_size: 8
  tf32: true

optimizer:
  lr: 1e-4
  weight_decay: 0.01
  max_grad_norm: 0

ema:
  enabled: false

validation:
  samples: 4
  every: 3000

checkpoint:
  every: 3000

log:
  preview_every: 3000
  tensorboard: true

preview:
  count: 4
  encoded: true

sample:
  guidance: 7.5
  batch_size: 4
  weights: live
