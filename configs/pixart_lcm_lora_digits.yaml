# A small version of pixart_lcm_lora.yaml, for a CPU. It adapts the run of configs/pixart_digits.yaml.
recipe: lcm_lora
output_dir: runs/pixart_lcm_lora_digits
seed: 0

base:
  path: runs/pixart_digits

data:
  kind: captioned_digits

lcm:
  guidance: 1.1
  grid_steps: 20
  null_mask: empty  # The teacher was trained with this setting.

lora:
  rank: 8

train:
  steps: 400
  global_batch_size: 64

optimizer:
  name: adamw
  lr: 3e-4  # With no EMA to steady its target, it diverges at 2e-3.
  schedule: cosine
  warmup_steps: 20

ema:
  enabled: false

parallel:
  zero_stage: 0

checkpoint:
  every: 200

log:
  every: 50
  preview_every: 200
