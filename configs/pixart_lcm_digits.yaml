# A small version of pixart_lcm.yaml, for a CPU. It distils the run of configs/pixart_digits.yaml.
recipe: lcm
output_dir: runs/pixart_lcm_digits
seed: 0

base:
  path: runs/pixart_digits

data:
  kind: captioned_digits

lcm:
  guidance: 1.1
  grid_steps: 20
  null_mask: empty  # The teacher was trained with this setting.

train:
  steps: 600
  global_batch_size: 64

optimizer:
  name: adamw
  lr: 5e-4
  schedule: cosine
  warmup_steps: 20

parallel:
  zero_stage: 0

checkpoint:
  every: 200

log:
  every: 50
  preview_every: 200
