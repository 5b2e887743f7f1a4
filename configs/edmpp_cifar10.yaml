# EDM with the DDPM++ network on CIFAR-10, as DDAE trains it on 4 GPUs.
recipe: pixel
output_dir: runs/edmpp_cifar10
seed: 1337

model:
  preset: ddpmpp
  dropout: 0.13

data:
  kind: cifar10
  path: data/cifar-10-batches-py
  flip: true
  workers: 4

objective:
  kind: edm

train:
  epochs: 2000
  global_batch_size: 256

optimizer:
  name: adamw
  lr: 1e-4
  lr_scaling: linear
  lr_batch_size: 64
  warmup_epochs: 200
  warmup_start: 0
  max_grad_norm: 1.0

ema:
  decay: 0.9993
  warmup: power

parallel:
  zero_stage: 1

checkpoint:
  every: 2000
  keep_every: 19531  # 100 epochs

log:
  every: 100
  median: true
  preview_every_epochs: 100

sample:
  solver: heun
  steps: 18
  num: 50000
  batch_size: 100
