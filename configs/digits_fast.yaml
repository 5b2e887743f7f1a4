# The demo with every method of docs/2-train/faster.md. It shows the keys, and the tests run it.
# It downloads facebook/dinov2-small (88 MB).
output_dir: runs/digits_fast
seed: 0

model:
  preset: promoe_s
  input_size: 8
  in_channels: 1
  hidden_size: 64
  depth: 4
  num_heads: 4
  norm: rms_norm
  rope: true
  qk_norm: rms
  mlp: swiglu

objective:
  kind: flow
  direction_loss: 1.0
  direction_over: sample  # The cosine over a single channel would be only a sign.

repa:
  teacher: facebook/dinov2-small
  block: 1
  projector_width: 128
  stop_step: 400
  feature_cache: ${output_dir}/teacher_features.sqlite

tread:
  first_block: 1
  last_block: 2
  stop_step: 600

data:
  kind: digits

train:
  steps: 800
  global_batch_size: 64

optimizer:
  name: muon
  lr: 2e-3

parallel:
  zero_stage: 3

checkpoint:
  every: 200

log:
  every: 20
  preview_every: 200

sample:
  steps: 20
  guidance: 2.0
