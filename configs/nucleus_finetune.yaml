# All 17B weights of Nucleus-Image at 1024 pixels, on 8 GPUs of 80 GB. It has not been run on the published weights.
# data.path is a cache, so that no rank holds the text encoder: docs/4-recipes/large-models.md shows how to make it.
recipe: finetune
output_dir: runs/nucleus_finetune
seed: 0

base:
  path: NucleusAI/Nucleus-Image

text_encoder:
  max_length: 512

data:
  kind: cache
  path: data/nucleus-cache
  image_size: 1024
  buckets: true
  workers: 2

train:
  steps: 10000
  global_batch_size: 64
  micro_batch_size: 2
  activation_checkpointing: true

optimizer:
  name: adamw
  lr: 1e-5
  warmup_steps: 200
  max_grad_norm: 1.0

ema:
  decay: 0.999

parallel:
  zero_stage: 3
  expert_parallel: 8

checkpoint:  # One takes 252 GiB.
  every: 1000
  keep: 2

sample:
  prompts:
    - a small dragon asleep on a pile of books
