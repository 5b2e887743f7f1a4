"""diffusers' own DiT and its pipeline, tiny and untrained: 4×8×8 latents for images of 16×16."""

import json

import diffusers
import torch

from tests.support.vae import save_small_vae

SIZES = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
NAMES = {"0": "tench, Tinca tinca", "1": "goldfish", "134": "crane", "517": "crane"}


def their_dit(seed=0, shares_embeddings=False, **changes):
    torch.manual_seed(seed)
    model = diffusers.DiTTransformer2DModel(**SIZES | {"out_channels": 8} | changes).eval()
    for weight in model.parameters():
        weight.detach().normal_(0, 0.1)
    if shares_embeddings:
        first, *others = (block.norm1.emb for block in model.transformer_blocks)
        for other in others:
            other.load_state_dict(first.state_dict())
    return model


def save_dit_pipeline(folder, model, scheduler=None, **options):
    """`options` are those of `save_pretrained`."""
    vae = diffusers.AutoencoderKL.from_pretrained(save_small_vae(folder.with_name(f"{folder.name}-vae")))
    scheduler = scheduler or diffusers.DDIMScheduler(clip_sample=False)
    diffusers.DiTPipeline(model, vae, scheduler).save_pretrained(folder, **options)
    return folder


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_same_outputs(ours, theirs, classes=None):
    """`classes` is the number of our model's, if it has fewer. The last label is the null label."""
    null = theirs.config.num_embeds_ada_norm
    x = torch.randn(3, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    t = torch.tensor([0, 500, 999])
    want = theirs(x, t, torch.tensor([0, 1, null])).sample
    got = ours(x, t, torch.tensor([0, 1, classes or null])).sample
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5)
