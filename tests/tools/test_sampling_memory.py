"""`moediff sample` with 16-bit or sharded weights draws what the whole model in fp32 weights draws."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from moediff.checkpoint.pretrained import WEIGHTS_FILE
from moediff.cli.main import main
from moediff.convert.export_notes import write_network
from moediff.data.encoders.text import TextEncoder
from moediff.distributed.cluster import Cluster, join_ranks
from moediff.inference.device_model import DeviceModel
from moediff.inference.generation import computing_in
from moediff.inference.loading import open_model
from moediff.tools.sampling import memory
from tests.support.lora import random_dit, save_dit
from tests.support.published import IMAGE_SIZE, LENGTH, SAVERS
from tests.support.ranks import Ranks
from tests.support.text import save_tiny_pixart, save_tiny_sd, watch_encoders

CPU = torch.device("cpu")
ALONE = Cluster(0, 1, CPU)
TEXT_MODELS = {"pixart": save_tiny_pixart, "sd": save_tiny_sd, **SAVERS}
PROMPTS = [option for prompt in ("a", "b c", "d", "e f", "g") for option in ("--prompt", prompt)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, save in TEXT_MODELS.items():
        save(folder / name)
    for name in SAVERS:  # The published pipelines draw 1024 pixels.
        stored = open_model(folder / name)
        sample = stored.usage.sample.model_copy(update={"image_size": IMAGE_SIZE})
        text = stored.usage.text_encoder.model_copy(update={"max_length": LENGTH})
        usage = stored.usage.model_copy(update={"sample": sample, "text_encoder": text})
        write_network(replace(stored, usage=usage), folder / f"small-{name}")
    for name in "diffmoe", "promoe_tc", "expert_choice":
        save_dit(folder / name, name)
    return folder


def command(model, out, *options):
    return ["sample", str(model), "--out", str(out), "--steps", "2", "--batch-size", "2", *options]


def images(out):
    return np.load(out / "samples.npz")["arr_0"]


def prediction(stored, model, precision):
    usage = stored.usage.text_encoder
    conditioning = stored.network.conditioning(usage and usage.model_copy(update={"max_length": 12}))
    shape = stored.network.sample_shape[0], 8, 8
    condition = conditioning.encode(["a b", "c"] if usage else [0, 1], shape, CPU)
    x = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), computing_in(precision, CPU):
        return conditioning.predict(model, x, torch.tensor([997.0, 3.0]), condition).sample


@pytest.mark.parametrize("name", ["diffmoe", "promoe_tc", *TEXT_MODELS])
def test_bf16_weights_change_no_bit_of_a_bf16_prediction(models, name):
    stored = open_model(models / name)
    placed = DeviceModel(stored, "bf16", ALONE)
    placed.load()
    held = sum(each.untyped_storage().nbytes() for each in placed.module.state_dict().values())

    assert held == placed.bytes_on_rank() < 0.9 * DeviceModel(stored, "fp32", ALONE).bytes_on_rank()
    assert torch.equal(prediction(stored, placed.module, "bf16"), prediction(stored, stored.load(), "bf16"))


def test_the_encoder_and_the_model_take_turns(models, tmp_path, monkeypatch):
    encoders, loaded = watch_encoders(monkeypatch), []
    load, encode = DeviceModel.load, TextEncoder.__call__

    def watched_load(placed):
        assert all(encoder() is None for encoder in encoders)
        load(placed)
        loaded.append(placed.module.proj_out.weight)

    def watched_encode(encoder, tokens):
        assert all(weight.untyped_storage().nbytes() == 4 for weight in loaded)
        return encode(encoder, tokens)

    monkeypatch.setattr(DeviceModel, "load", watched_load)
    monkeypatch.setattr(TextEncoder, "__call__", watched_encode)
    assert main(command(models / "pixart", tmp_path / "once", *PROMPTS, "--guidance", "2", "3")) == 0
    assert len(encoders) == 1

    loaded.clear()
    monkeypatch.setattr(memory, "MAX_FEATURE_BYTES", 1)
    assert main(command(models / "pixart", tmp_path / "often", *PROMPTS, "--guidance", "3")) == 0
    assert len(encoders) == 1 + 3
    assert np.array_equal(images(tmp_path / "often"), images(tmp_path / "once/step-00000000-guidance-3"))


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(tmp_path, capsys):
    """The file is sparse, and describes over 2 TB."""
    sizes = ["model.hidden_size=65536", "model.depth=16", "model.num_heads=128", "model.head_dim=128"]
    network, folder = (
        random_dit("dense", *sizes).network,
        save_dit(tmp_path / "huge", "dense") / "transformer",
    )
    header, end = {}, 0
    for name, shape in network.shapes.items():
        offsets = [end, end := end + 4 * math.prod(shape)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / WEIGHTS_FILE).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(network.file_config()))

    status = main(command(folder.parent, tmp_path / "out", "--num", "1"))
    (folder / WEIGHTS_FILE).unlink()

    assert status == 2
    message = " ".join(capsys.readouterr().err.split())
    assert f"need {end / 2**30:,.2f} GiB on each rank" in message
    assert "--precision bf16, which needs" in message
    assert not (tmp_path / "out").exists()


def cases(models):
    """Three ranks get batches of 2, 2 and 1, or leave the last rank or two without any."""
    yield "diffmoe", ["--num", "9"]
    yield "promoe_tc", ["--num", "1", "--precision", "bf16"]
    guided = ["--guide", str(models / "diffmoe"), "--guidance-interval", "0", "0.7", "--solver", "sde"]
    yield "expert_choice", ["--num", "7", *guided]
    yield "sd", [*PROMPTS, "--num", "3"]
    yield "pixart", [*PROMPTS, "--num", "7", "--guidance", "1"]
    for name in SAVERS:
        yield f"small-{name}", [*PROMPTS, "--precision", "bf16"]


def sample_sharded(models, folder):
    with join_ranks():
        for name, options in cases(models):
            assert main(command(models / name, folder / name, *options, "--shard")) == 0


@pytest.mark.thorough
def test_three_ranks_with_sharded_weights_draw_what_one_rank_draws(models, tmp_path):
    with Ranks(3, tmp_path, sample_sharded, models, tmp_path / "sharded") as ranks:
        output = ranks.expect(0, 0, 0, timeout=300)

    assert output.count("Each rank holds") == len(list(cases(models)))
    for name, options in cases(models):
        assert main(command(models / name, tmp_path / name, *options)) == 0
        assert np.array_equal(images(tmp_path / "sharded" / name), images(tmp_path / name)), name
