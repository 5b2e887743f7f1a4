# In the format of the ProMoE repository, with the keys that its files use, at a tiny size.
model_name: "ProMoE_TC_S"
gpu_ids: [0, 1]
data_path: /data/training/imagenet/train

image_size: 64
total_train_batch_size: 8
lr: 3e-4
weight_decay: 0.01
use_pre_latents: False
resume_checkpoint: True
log_interval: 1

DiT_S_config:
  hidden_size: 16
  depth: 2
  num_heads: 2
  qk_norm: True
  MoE_config:
    num_routed_experts: 4
    moe_intermediate_size: 32  # Twice the width.
    shared_expert_intermediate_size: 24
    aux_loss_coef: 0
    norm_topk_prob: False
    seq_aux: False
    use_shared_expert: True
    interleave: True
    init_MoeMLP: False
    top_k: 1
    router_weight_mode: identity
    routing_contrastive_lam: 1
    use_top_k_for_routing_contrastive: True
    routing_contrastive_temperature: 0.07

val_every_step: 50000
step_list_for_sample: [300000, 500000]
num_fid_samples: 10000
sample_batch_size: 32
sample_steps: 100
sample_shift: 1.0
guide_scale_list: [1.0, 1.5]
save_img_num: 64
save_inception_features: False
