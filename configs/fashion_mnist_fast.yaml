# configs/compare_methods.yaml with the modern block, Muon and a shift, for half the compute.
# docs/2-train/faster.md compares the two.
# On Debian and Ubuntu, `apt install dataset-fashion-mnist` puts the data at this path.
output_dir: runs/fashion_mnist_fast
seed: 0

model:
  preset: promoe_s
  input_size: 28
  patch_size: 4
  in_channels: 1
  hidden_size: 64
  depth: 8
  num_heads: 2
  norm: rms_norm
  rope: true
  qk_norm: rms
  mlp: swiglu

objective:
  kind: flow
  shift: 0.5  # Images this small are better trained at lower noise levels.

data:
  kind: idx
  path: /usr/share/datasets/fashion-mnist

train:
  steps: 1300
  global_batch_size: 64

optimizer:
  name: muon
  lr: 1.2e-2  # The rate is constant, so each score on the way is that of a finished run of that length.
  warmup_steps: 100
  # These experts hold most of the weights but see few tokens, so Muon would gain no more than it costs.
  no_muon: ["*.experts.*", "*.unconditional.*"]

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
  shift: 1.0  # It would otherwise follow the objective's, which gives worse samples.
