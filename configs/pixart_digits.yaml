# A small PixArt on scikit-learn's 1,797 digits, with captions such as "a handwritten seven".
# With data.kind=captioned_folder data.path=DIR it trains on DIR's images and .txt files, resized to 8×8 grey.
recipe: pixart
output_dir: runs/pixart_digits
seed: 0

model:
  input_size: 8
  in_channels: 1
  hidden_size: 64
  depth: 3
  num_heads: 4
  caption_channels: 512
  learn_sigma: false

text_encoder:
  path: google-t5/t5-small
  max_length: 8

data:
  kind: captioned_digits

objective:
  kind: ddpm
  prediction: velocity  # Noise prediction magnifies errors 157 times at the last timestep.

train:
  steps: 1500
  global_batch_size: 64

optimizer:
  name: adamw
  lr: 3e-3
  schedule: cosine
  warmup_steps: 50

ema:
  decay: 0.995

parallel:
  zero_stage: 0

checkpoint:
  every: 500

log:
  every: 100
  preview_every: 500

sample:
  solver: ddim
  spacing: trailing
  steps: 20
  guidance: 2.0
  prompts:
    - a handwritten zero
    - a handwritten one
    - a handwritten two
    - a handwritten three
    - a handwritten four
    - a handwritten five
    - a handwritten six
    - a handwritten seven
    - a handwritten eight
    - a handwritten nine
