# EDM with the DDPM++ network and augmentation on CIFAR-10, as DDAE trains it on 8 GPUs.
recipe: pixel
output_dir: runs/edmpp_aug_cifar10
seed: 1337

model:
  preset: ddpmpp
  dropout: 0.13

data:
  kind: cifar10
  path: data/cifar-10-batches-py
  flip: false  # DDAE also flips here, which makes the augmentation's flip label meaningless. true repeats that.
  workers: 4

augment_probability: 0.12

objective:
  kind: edm

train:
  epochs: 4000
  global_batch_size: 512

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
  keep_every: 9766  # 100 epochs

log:
  every: 100
  median: true
  preview_every_epochs: 100

sample:
  solver: heun
  steps: 18
  num: 50000
  batch_size: 100
