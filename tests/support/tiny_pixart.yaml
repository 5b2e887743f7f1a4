# Fine-tunes `save_tiny_pixart` on `save_captioned_folder`, so that tests/support/plain.py can follow.
recipe: pixart
output_dir: unused
seed: 5
prompt_dropout: 0.3

text_encoder:
  max_length: 10

data:
  kind: captioned_folder
  buckets: true
  flip: true

train:
  steps: 5
  global_batch_size: 4

optimizer:
  name: sgd
  lr: 0.1

ema:
  decay: 0.5
  warmup: false

sample:
  steps: 2
  prompts: ['A "red" fox/🦊', snow]
