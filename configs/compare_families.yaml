# The dense DiT of `python -m demos.compare_families`, which adds the experts.
# On Debian and Ubuntu, `apt install dataset-fashion-mnist` puts the data at this path.
output_dir: runs/compare_families_dense
seed: 0

model:
  preset: dit_s
  input_size: 28
  patch_size: 4
  in_channels: 1
  hidden_size: 96
  depth: 4
  num_heads: 3
  num_classes: 10

data:
  kind: idx
  path: /usr/share/datasets/fashion-mnist

train:
  steps: 4000
  global_batch_size: 64

optimizer:
  name: adamw
  lr: 1e-3  # The rate is constant, so the midpoint that gets upcycled equals a finished run of half the length.
  warmup_steps: 100

parallel:
  zero_stage: 0

validation:
  samples: 2048

checkpoint:
  every: 200

log:
  every: 50
  preview_every: 0

sample:
  steps: 20
  guidance: 1.0
  batch_size: 64
