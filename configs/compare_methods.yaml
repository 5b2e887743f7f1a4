# The published ProMoE recipe at a size for one CPU core: the baseline of `python -m demos.compare_methods`.
# On Debian and Ubuntu, `apt install dataset-fashion-mnist` puts the data at this path.
output_dir: runs/compare_methods_published
seed: 0

model:
  preset: promoe_s
  input_size: 28
  patch_size: 4
  in_channels: 1
  hidden_size: 64
  depth: 8
  num_heads: 2

data:
  kind: idx
  path: /usr/share/datasets/fashion-mnist

train:
  steps: 3000
  global_batch_size: 64

optimizer:
  name: adamw
  lr: 1.2e-2  # The rate is constant, so each score on the way is that of a finished run of that length.
  warmup_steps: 100

parallel:
  zero_stage: 0

eval:
  every: 500
  samples: 2000
  steps: 16
  batch_size: 100
  features: backbone
  model: microsoft/resnet-50
  input_size: 64
  reference:
    kind: idx
    path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz

checkpoint:
  every: 250
  keep: 1

log:
  every: 50
  preview_every: 0

sample:
  steps: 30
  guidance: 1.0
  shift: 1.0  # All runs have the same sampler, whatever shift they train with.
