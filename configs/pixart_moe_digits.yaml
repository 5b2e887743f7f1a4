# Upcycles the run of configs/pixart_digits.yaml to ProMoE, on a CPU. It starts with that run's outputs.
recipe: pixart
output_dir: runs/pixart_moe_digits
seed: 1  # With the parent's seed, it would see the parent's batches again.
init_from: runs/pixart_digits

model:
  moe:
    router: promoe_tc
    num_experts: 4
    contrastive_weight: 0.1

data:
  kind: captioned_digits

train:
  steps: 300
  global_batch_size: 64

optimizer:
  name: adamw
  lr: 1e-3
  schedule: cosine
  warmup_steps: 20

ema:
  decay: 0.98

parallel:
  zero_stage: 0

checkpoint:
  every: 300

log:
  every: 50
  preview_every: 300
