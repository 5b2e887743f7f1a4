recipe: flow.Flow
output_dir: runs/flow
settings:
  width: 256
train:
  steps: 2000
  global_batch_size: 64
optimizer:
  lr: 3e-3
  schedule: cosine
log:
  every: 100
  median: true
