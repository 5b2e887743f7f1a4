# A small DiT with the router of router.py, on scikit-learn's 1,797 digits:
#   moediff train --config examples/own_router/router.yaml
#   moediff sample runs/own_router --out samples --num 40 --trust-code
output_dir: runs/own_router

model:
  input_size: 8
  in_channels: 1
  hidden_size: 64
  depth: 4
  num_heads: 4
  use_swiglu: true
  moe:
    router: router.SigmoidRouter
    num_experts: 8
    experts_per_token: 2
    expert_width: 64
    shared_expert: true
    shared_width: 64
    settings:
      scale: 2.0
      bias_rate: 0.001

data:
  kind: digits

train:
  steps: 800
  global_batch_size: 64

optimizer:
  lr: 2e-3

parallel:
  zero_stage: 3

log:
  every: 20
  preview_every: 200

sample:
  steps: 20
  guidance: 2.0
