"""What diffusers' `DiTTransformer2DModel` calls the tensors of our DiT."""

import re

CLASS_NAME = "DiTTransformer2DModel"
NULL_LABEL = 1000  # `DiTPipeline` takes no other.
# In diffusers' DiT, every block has its own embeddings. The output head uses those of the first.
EMBEDDINGS = "transformer_blocks.{}.norm1.emb."

RENAMES = [
    (r"^(?=(timestep|label)_embedding)", EMBEDDINGS.format(0)),
    (r"^block_embeddings\.(\d+)\.", EMBEDDINGS.format(r"\1")),
    (r"timestep_embedding\.up", "timestep_embedder.linear_1"),
    (r"timestep_embedding\.down", "timestep_embedder.linear_2"),
    (r"label_embedding", "class_embedder.embedding_table"),
    (r"^patch_embedding", "pos_embed.proj"),
    (r"^head\.modulation", "proj_out_1"),
    (r"^head\.linear", "proj_out_2"),
    (r"^blocks", "transformer_blocks"),
    (r"\.modulation", ".norm1.linear"),
    (r"\.attention\.proj", ".attn1.to_out.0"),
    (r"\.mlp_norm", ".norm3"),
    (r"\.mlp\.up", ".ff.net.0.proj"),
    (r"\.mlp\.down", ".ff.net.2"),
]


def diffusers_names(name: str) -> list[str]:
    """The tensors that our tensor `name` joins along its first axis. diffusers stores no position table."""
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    if ".attention.qkv" in name:
        return [name.replace(".attention.qkv", f".attn1.to_{letter}") for letter in "qkv"]
    return [] if name == "position_table" else [name]
