"""Nucleus-Image and HiDream-I1 as real diffusers pipelines, tiny and untrained. Nothing is downloaded.

Both have latents of 4 channels, for images that are twice as wide.
"""

import string

import diffusers
import tokenizers
import torch
import transformers

IMAGE_SIZE = 16
LENGTH = 16
NUCLEUS = {
    "in_channels": 16,
    "out_channels": 4,
    "num_layers": 3,
    "attention_head_dim": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "joint_attention_dim": 16,
    "axes_dims_rope": (2, 2, 4),
    "mlp_ratio": 6.0,
    "dense_moe_strategy": "leave_first_block_dense",
    "num_experts": 4,
    "moe_intermediate_dim": 24,
    "capacity_factors": [0.0, 2.0, 1.3],
}
HIDREAM = {
    "patch_size": 2,
    "in_channels": 4,
    "num_layers": 2,
    "num_single_layers": 1,
    "attention_head_dim": 8,
    "num_attention_heads": 4,
    "caption_channels": [32, 16],
    "text_emb_dim": 16,
    "axes_dims_rope": (4, 2, 2),
    "max_resolution": (8, 8),
    "llama_layers": [0, 1, 1],
}
WORDS = ["<pad>", "<unk>", "</s>", "system", "user", "assistant", *string.ascii_lowercase]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} "
    "{{ message.content[:1] if message.content is string else message.content[0].text }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def nucleus_transformer(**architecture):
    model = diffusers.NucleusMoEImageTransformer2DModel(**NUCLEUS | architecture)
    for name, weight in model.named_parameters():
        if ".experts." in name:  # diffusers leaves the stacks uninitialised.
            torch.nn.init.normal_(weight, std=0.1)
    return model


def hidream_transformer(**architecture):
    return diffusers.HiDreamImageTransformer2DModel(**HIDREAM | architecture)


def save_tiny_nucleus(folder, seed=0, **architecture):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    text = {"num_hidden_layers": 8, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    qwen = transformers.Qwen3VLConfig(
        text_config={"vocab_size": len(WORDS), **text, **sizes},
        vision_config={"depth": 1, "num_heads": 2, "out_hidden_size": 16, **sizes},
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 2],
        num_res_blocks=1,
        temperal_downsample=[False],
        latents_mean=[0.1, -0.2, 0.0, 0.3],
        latents_std=[0.5, 1.5, 1.0, 2.0],
    )
    diffusers.NucleusMoEImagePipeline(
        transformer=nucleus_transformer(**architecture),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen),
        processor=_tokenizer(chat_template=TEMPLATE),
    ).save_pretrained(folder, max_shard_size="100KB")
    return folder


def save_tiny_hidream(folder, seed=0, **architecture):
    torch.manual_seed(seed)
    shared = {"vocab_size": len(WORDS), "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(
        hidden_size=8,
        intermediate_size=8,
        projection_dim=8,
        num_hidden_layers=1,
        max_position_embeddings=LENGTH,
        bos_token_id=0,
        eos_token_id=2,
        **shared,
    )
    t5 = transformers.T5Config(vocab_size=len(WORDS), d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    llama = transformers.LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=2, **shared)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
        shift_factor=0.1159,
        scaling_factor=0.3611,
    )
    diffusers.HiDreamImagePipeline(
        transformer=hidream_transformer(**architecture),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae,
        text_encoder=transformers.CLIPTextModelWithProjection(clip),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
        text_encoder_3=transformers.T5EncoderModel(t5),
        text_encoder_4=transformers.LlamaForCausalLM(llama),
        **{f"tokenizer{suffix}": _tokenizer() for suffix in ("", "_2", "_3", "_4")},
    ).save_pretrained(folder, max_shard_size="500KB")
    return folder


SAVERS = {"nucleus": save_tiny_nucleus, "hidream": save_tiny_hidream}


def is_nucleus(model):
    return "Nucleus" in type(model).__name__


def pipeline_images(pipeline, prompt, noise, **call):
    pipeline.default_sample_size = noise.shape[-1]
    pipeline.set_progress_bar_config(disable=True)
    if is_nucleus(pipeline):
        noise = pipeline._pack_latents(noise, *noise.shape, 2)
    return 255 * pipeline(prompt, latents=noise, output_type="np", **call).images


def _tokenizer(**options):
    """Its words are single letters."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(WORDS))), "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)
