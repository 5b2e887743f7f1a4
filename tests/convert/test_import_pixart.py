"""`moediff import` on the .pth files of PixArt's own trainer."""

import pickle

import pytest
import torch

from moediff import load_model
from moediff.cli.main import main
from moediff.inference.loading import open_model
from tests.support.lcm import assert_matches, vectors

NATIVE = vectors("native")
STATE = {key.removeprefix("native."): values for key, values in NATIVE.items() if key.startswith("native.")}
CONFIG = """
recipe: pixart
model: {input_size: 8, hidden_size: 24, depth: 2, num_heads: 2, caption_channels: 16, interpolation_scale: 2}
data: {kind: pixart, path: data}
train: {steps: 1}
"""


@pytest.fixture
def imported(tmp_path, capsys):
    def run(content, *overrides, name="epoch_2_step_700.pth", status=0):
        """Returns the run folder, and what the command said."""
        torch.save(content, tmp_path / name)
        (tmp_path / "model.yaml").write_text(CONFIG)
        paths = [tmp_path / name, "--config", tmp_path / "model.yaml", "--out", tmp_path / "run"]
        assert main(["import", *map(str, paths), *overrides]) == status
        assert (tmp_path / "run").exists() == (status == 0)
        return tmp_path / "run", " ".join("".join(capsys.readouterr()).split())

    return run


def assert_gives_upstreams_outputs(model):
    for shape in ("square", "wide"):
        output = model(
            NATIVE[f"in.latents_{shape}"],
            encoder_hidden_states=NATIVE["in.caption"],
            encoder_attention_mask=NATIVE["in.caption_mask"],
            timestep=NATIVE["in.timestep"],
            added_cond_kwargs={name: NATIVE[f"in.{name}"] for name in ("resolution", "aspect_ratio")},
        )
        assert_matches(output.sample, NATIVE[f"out.{shape}"])


def test_a_trainers_checkpoint_gives_upstreams_outputs(imported):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))])
    run, _ = imported(
        {
            "state_dict": STATE,
            "state_dict_ema": {key: (2 * values).half() for key, values in STATE.items()},
            "optimizer": optimizer.state_dict(),
            "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1).state_dict(),
            "epoch": 2,
        }
    )
    live, average = load_model(run, "live"), load_model(run, "ema")

    assert_gives_upstreams_outputs(live)
    doubled = {name: (2 * values).half().float() for name, values in live.state_dict().items()}
    torch.testing.assert_close(average.state_dict(), doubled, rtol=0, atol=0)
    assert open_model(run).step == 700


def test_a_bare_state_dict_from_a_wrapped_model(imported):
    run, _ = imported({f"module.{key}": values for key, values in STATE.items()}, name="PixArt-XL-2.pth")
    assert_gives_upstreams_outputs(load_model(run))


def test_the_file_says_whether_there_are_micro_conditions(imported):
    state = {key: values for key, values in STATE.items() if not key.startswith(("csize_", "ar_"))}
    run, output = imported({"state_dict": state}, "model.input_size=128")
    assert load_model(run).use_additional_conditions is False
    assert "no micro-conditions" in output


def test_the_files_null_caption_serves_where_there_is_no_encoder(imported):
    stored = open_model(imported({"state_dict": STATE})[0])
    assert torch.equal(stored.constants["null_caption"], STATE["y_embedder.y_embedding"])
    assert stored.constants["null_mask"].tolist() == [1, 0, 0, 0, 0, 0]


def test_an_encoder_makes_the_null_caption_at_the_files_length(imported):
    stored = open_model(imported({"state_dict": STATE}, "text_encoder.path=t5")[0])
    assert (stored.constants, stored.usage.text_encoder.max_length) == ({}, 6)


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"blocks.0.attn.q_norm.weight": torch.ones(24)}, [], "has QK normalisation"),
        ({"blocks.0.attn.k_norm.bias": torch.ones(24)}, [], "has QK normalisation"),
        ({"blocks.1.attn.sr.weight": torch.ones(24)}, [], "has key and value compression"),
        ({"blocks.1.attn.norm.weight": torch.ones(24)}, [], "has key and value compression"),
        ({"blocks.1.mlp.fc1.bias": None}, [], "Missing: blocks.1.mlp.fc1.bias."),
        ({"blocks.1.mlp.fc1.bias": "text"}, [], "Not floating-point tensors: blocks.1.mlp.fc1.bias."),
        ({"t_block.1.weight": None}, [], "is not a checkpoint of PixArt's own trainer"),
        ({"extra": pickle.Pickler}, [], "loading that could run code"),
        ({}, ["model.moe.router=token_choice"], "Import it without model.moe"),
        ({}, ["model.depth=1"], "Extra: blocks.1."),
        ({}, ["model.caption_channels=8"], "y_embedder.y_proj.fc1.weight is [24, 16], not [24, 8]"),
        ({}, ["model.num_heads=5"], "model.num_heads (5) must divide"),
        ({}, ["text_encoder.max_length=120"], "has 6 tokens"),
    ],
)
def test_refusals(imported, changes, overrides, message):
    state = {key: values for key, values in (STATE | changes).items() if values is not None}
    assert message in imported({"state_dict": state}, *overrides, status=2)[1]
