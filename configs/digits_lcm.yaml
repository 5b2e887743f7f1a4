# Distils the demo's ProMoE (configs/digits.yaml) into a student that needs 2 to 4 steps.
recipe: lcm
output_dir: runs/digits_lcm
seed: 0

base:
  path: runs/digits

data:
  kind: digits

lcm:
  guidance: 1.2
  grid_steps: 20

train:
  steps: 600
  global_batch_size: 64

optimizer:
  name: adamw
  lr: 5e-4
  schedule: cosine
  warmup_steps: 20

parallel:
  zero_stage: 3

checkpoint:
  every: 200

log:
  every: 50
  preview_every: 200
