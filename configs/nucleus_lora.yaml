# LoRA on the attention and the routed experts of Nucleus-Image at 1024 pixels. It has not been run on the published weights.
# data.path is a cache, so that no rank holds the text encoder: docs/4-recipes/large-models.md shows how to make it.
recipe: lora
output_dir: runs/nucleus_lora
seed: 0

base:
  path: NucleusAI/Nucleus-Image
  dtype: bf16

lora:
  rank: 16
  alpha: 16
  targets: [to_q, to_k, to_v, to_out.0, add_k_proj, add_v_proj, experts.up_weight, experts.down_weight]

text_encoder:
  max_length: 512

data:
  kind: cache
  path: data/nucleus-cache
  image_size: 1024
  buckets: true
  workers: 2

train:
  steps: 2000
  global_batch_size: 8
  micro_batch_size: 1
  activation_checkpointing: true

optimizer:
  name: adamw
  lr: 1e-4
  warmup_steps: 100
  max_grad_norm: 1.0

ema:
  enabled: false

parallel:  # On several GPUs, also set expert_parallel, which must divide the 64 experts.
  zero_stage: 3

checkpoint:
  every: 250
  keep: 8

log:
  preview_every: 250

sample:
  prompts:
    - a small dragon asleep on a pile of books
