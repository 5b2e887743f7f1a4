# LCM-LoRA on PixArt-α at 1024 pixels, with its authors' settings for 8 GPUs of 16 samples: a global batch of 128.
# data.path is a data set in PixArt's layout, with its stored T5 and VAE features.
recipe: lcm_lora
output_dir: runs/pixart_lcm_lora
seed: 0

base:
  path: PixArt-alpha/PixArt-XL-2-1024-MS

lcm:
  guidance: 5.5  # PixArt counts guidance from 0, and calls this 4.5.
  grid_steps: 50
  loss: huber
  huber_c: 0.001

lora:  # It adapts every linear layer and the patch convolution.
  rank: 32
  alpha: 8
  init: kaiming

ema:
  enabled: false

data:
  kind: pixart
  path: pixart-data
  stored_latents: true
  stored_captions: true
  buckets: true
  max_ratio: 4
  workers: 8

train:
  epochs: 10
  global_batch_size: 128
  precision: fp16
  activation_checkpointing: true

optimizer:
  name: adamw
  lr: 2e-5
  lr_scaling: sqrt  # 1.41e-5 at this batch.
  eps: 1e-10
  warmup_steps: 100
  warmup_start: 0
  max_grad_norm: 0.01

parallel:
  zero_stage: 2  # At stage 3, the teacher's passes through the same weights would defeat prefetching.
  timeout_seconds: 5400

checkpoint:
  every: 200
  every_epochs: 1

log:
  every: 10
  preview_every: 200

sample:
  batch_size: 8
  prompts:
    - a red fox asleep in fresh snow
    - a lighthouse on a cliff at dusk, oil painting
    - portrait of an old fisherman, soft window light
    - a bowl of ramen seen from above
    - a paper boat on a flooded street at night
