# ProMoE-L: 12 routed experts, an unconditional and a shared one.
# The training settings are those of ProMoE's published ImageNet runs at 256 pixels.
output_dir: runs/promoe_l
seed: 0

model:
  preset: promoe_l

data:  # docs/1-start/imagenet.md shows how to make this cache. data.kind=synthetic needs none.
  kind: cache
  path: data/imagenet-256-latents
  flip: true
  workers: 2

vae:
  path: stabilityai/sd-vae-ft-mse
  scaling: 0.18215

train:
  steps: 500000
  global_batch_size: 256
  routing_group_size: 64

optimizer:
  name: adamw
  lr: 1e-4
  max_grad_norm: 0.5

ema:
  decay: 0.9999
  warmup: false

parallel:
  zero_stage: 3
  expert_parallel: 4

checkpoint:
  every: 1000

log:
  preview_every: 10000

validation:
  samples: 1024
  every: 5000

sample:  # The settings of the published FIDs. For the FIDs without guidance, pass --guidance 1.
  num: 50000
  steps: 250
  guidance: 1.5
  labels: random
