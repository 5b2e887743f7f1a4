# ProMoE-XL with the methods of docs/2-train/faster.md. NOT YET TRAINED: each setting comes from the paper
# named beside it, and neither those papers nor we have tried them together at this size.
output_dir: runs/promoe_xl_fast
seed: 0

model:  # LightningDiT's block. Its authors advise QK-norm against overflows.
  preset: promoe_xl
  norm: rms_norm
  rope: true
  qk_norm: rms
  mlp: swiglu

objective:
  kind: flow
  direction_loss: 1.0  # LightningDiT

repa:  # REPA, after 8 blocks
  teacher: facebook/dinov2-base
  block: 7
  weight: 0.5
  stop_step: 250000  # HASTE

tread:  # TREAD
  drop_fraction: 0.5
  first_block: 2
  last_block: 24
  stop_step: 360000  # From no paper: the last tenth shows the routers all tokens, as sampling does.

data:  # `moediff cache --images` makes this cache. data.kind=synthetic needs only the teacher.
  kind: cache
  path: data/imagenet-256-latents-and-images
  flip: true
  workers: 2

vae:
  path: stabilityai/sd-vae-ft-mse
  scaling: 0.18215

train:
  steps: 400000  # TREAD
  global_batch_size: 256
  routing_group_size: 64

optimizer:
  name: adamw
  lr: 1e-4  # ProMoE and REPA, at this batch size
  betas: [0.9, 0.95]  # LightningDiT
  max_grad_norm: 0  # LightningDiT finds clipping harmful with the direction loss.

ema:
  decay: 0.9999
  warmup: false

parallel:
  zero_stage: 3
  expert_parallel: 4

checkpoint:
  every: 1000
  keep_steps: [25000]  # The guide for `moediff sample --autoguidance`.

log:
  preview_every: 10000

validation:
  samples: 1024
  every: 5000

eval:  # A cheap score for following the run. It cannot be compared with published FIDs.
  every: 25000
  samples: 10000
  solver: euler
  steps: 50
  guidance: 1.0

sample:  # REPA
  num: 50000
  solver: sde
  steps: 250
  guidance: 1.8
  guidance_interval: [0, 0.7]
  labels: random
