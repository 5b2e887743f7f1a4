# A structure adapter that makes the digits demo follow edge maps. `python -m demos.follow_edges` runs it.
recipe: conditional_lora
output_dir: runs/edges_digits

base:
  path: runs/digits

adapters:
  edges:
    encoder: {kind: canny}  # It sees the digit enlarged to 32×32, the size that this mapper needs for 4×4 tokens.
    mapper: pyramid
    mode: only_self
    rank: 64
    c_dim: 64
    cfg: false
    optimize: true

data:
  kind: digits

train:
  steps: 1500
  global_batch_size: 32

optimizer:
  lr: 2e-3
  schedule: cosine
  warmup_steps: 50

ema:
  enabled: false

parallel:
  zero_stage: 0

validation:
  samples: 170
  every: 250

log:
  every: 50
  preview_every: 500

preview:
  count: 10
  encoded: true

sample:
  guidance: 1.0
  weights: live
