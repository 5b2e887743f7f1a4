# Teaches the PixArt of pixart_digits.yaml to draw dark digits on white.
# `python -m demos.adapt_digits` trains the base, writes the images with their .txt files, and runs this.
recipe: lora
output_dir: runs/pixart_lora_digits
seed: 0

base:
  path: runs/pixart_digits

lora:
  rank: 4
  alpha: 8

data:
  kind: captioned_folder
  path: runs/inverted_digits

prompt_dropout: 0.1  # Guidance needs the empty prompt to learn the new look too.

train:
  steps: 400
  global_batch_size: 32

optimizer:
  name: adamw
  lr: 4e-3
  schedule: cosine
  warmup_steps: 20
  max_grad_norm: 1.0

ema:
  enabled: false

parallel:
  zero_stage: 0

log:
  every: 50
  preview_every: 200
