# LoRA on PixArt-α at 512 pixels, with the settings of its authors' run on one GPU: a global batch of 16.
# data.path is a folder of images with a metadata.jsonl or metadata.csv that gives `file_name` and `text`.
recipe: lora
output_dir: runs/pixart_lora
seed: 0

base:
  path: PixArt-alpha/PixArt-XL-2-512x512

lora:
  rank: 16
  alpha: 8
  init: gaussian
  targets: [to_q, to_k, to_v, to_out.0, ff.net.0.proj, ff.net.2, proj, proj_out, linear, linear_1, linear_2]

text_encoder:
  max_length: 120

data:
  kind: metadata
  path: data/images
  random_crop: true
  flip: true
  workers: 4

train:
  epochs: 80
  global_batch_size: 16
  precision: fp16

optimizer:
  name: adamw
  lr: 1e-5
  weight_decay: 0.01
  max_grad_norm: 1.0

ema:
  enabled: false

checkpoint:
  every: 1000
  keep: 10

log:
  preview_every_epochs: 5

sample:
  prompts:
    - a small dragon asleep on a pile of books
