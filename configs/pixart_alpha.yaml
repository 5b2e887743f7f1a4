# PixArt-α XL/2 on a data set in PixArt's layout. Add data.path=DIR.
# model.preset picks the size: pixart_alpha_256, pixart_alpha_512 or pixart_alpha_1024.
# init_from=PixArt-alpha/PixArt-XL-2-1024-MS fine-tunes the published model.
recipe: pixart
output_dir: runs/pixart_alpha

model:
  preset: pixart_alpha_1024

vae:
  path: stabilityai/sd-vae-ft-ema
  scaling: 0.18215

text_encoder:
  path: PixArt-alpha/PixArt-XL-2-1024-MS
  max_length: 120

data:
  kind: pixart
  path: pixart-data
  buckets: true
  workers: 8

train:
  epochs: 10
  global_batch_size: 256
  activation_checkpointing: true

optimizer:
  name: adamw
  lr: 1e-4
  lr_scaling: sqrt
  weight_decay: 0.03
  eps: 1e-10
  warmup_steps: 500
  warmup_start: 0
  max_grad_norm: 1.0

sample:
  solver: ddim
  spacing: trailing
  steps: 20
  guidance: 4.5
  batch_size: 8
  prompts:
    - a red fox asleep in fresh snow
    - a lighthouse on a cliff at dusk, oil painting
    - portrait of an old fisherman, soft window light
    - a bowl of ramen seen from above
