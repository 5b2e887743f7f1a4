"""Weights are read and written in chunks, and the files are those that the libraries read and write."""

import hashlib
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moediff import MoEDiffPipeline, load_model
from moediff.checkpoint import ranges, weight_writer
from moediff.checkpoint.pretrained import WEIGHTS_FILE
from moediff.checkpoint.reader import reader_of
from moediff.checkpoint.safetensors_file import DTYPES, SafetensorsFile, TensorType
from moediff.checkpoint.weight_writer import Share, write_weights
from moediff.cli.main import main
from moediff.errors import UserError
from moediff.inference.loading import open_model
from moediff.inference.pipeline import pipeline_of
from moediff.models.dit import DiT
from tests.support.lora import random_dit


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(ranges, "CHUNK_ELEMENTS", 257)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(weight_writer, "MAX_SINGLE_FILE_BYTES", 50_000)
    monkeypatch.setattr(weight_writer, "SHARD_BYTES", 20_000)


def state_of(stored):
    return {name: stored.tensor(name) for name in stored.shapes}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_every_dtype_and_shape_agrees_with_the_library(tmp_path):
    tensors = {code: (torch.arange(603) % 7).view(3, 201).to(dtype) for code, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    types = {name: TensorType(tuple(values.shape), values.dtype) for name, values in tensors.items()}
    write_weights(tmp_path, types, reader_of(tensors))
    save_file(tensors, tmp_path / "theirs")
    theirs = SafetensorsFile(tmp_path / "theirs")

    torch.testing.assert_close(load_file(tmp_path / WEIGHTS_FILE), tensors, rtol=0, atol=0)
    assert theirs.tensors == types
    for name, values in tensors.items():
        start, stop = values.numel() // 3, values.numel()
        torch.testing.assert_close(theirs.read(name, start, stop), values.flatten()[start:], rtol=0, atol=0)


def test_saving_and_the_checksum_never_read_more_than_a_chunk(tmp_path):
    whole, sizes = random_dit("diffmoe"), []

    def read(name, start, stop):
        sizes.append(stop - start)
        return whole.read(name, start, stop)

    stored = replace(whole, read=read)
    pipeline_of(stored, is_for_saving=True).save_pretrained(tmp_path / "streamed")
    whole.load().save_pretrained(tmp_path / "plain")
    plain = b"".join(values.numpy().tobytes() for _, values in sorted(state_of(whole).items()))

    assert stored.checksum == hashlib.sha256(plain).hexdigest()[:16]
    assert max(sizes) == ranges.CHUNK_ELEMENTS
    streamed = tmp_path / "streamed/transformer"
    torch.testing.assert_close(load_file(streamed / WEIGHTS_FILE), state_of(whole), rtol=0, atol=0)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (streamed, tmp_path / "plain")]
    assert configs[0] == configs[1]


@pytest.mark.usefixtures("small_shards")
def test_shards_load_in_diffusers_and_do_not_depend_on_the_writers(tmp_path):
    stored = random_dit("diffmoe")
    pipeline_of(stored, is_for_saving=True).save_pretrained(tmp_path / "alone")
    counts = []
    for number in range(3):
        stored.save(tmp_path / "shared", Share(number, 3))
        counts.append(len(list((tmp_path / "shared").glob("*.safetensors"))))

    assert 1 < counts[0] < counts[1] < counts[2]
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone/transformer")
    for model in DiT.from_pretrained(tmp_path / "shared"), load_model(tmp_path / "alone"):
        torch.testing.assert_close(model.state_dict(), state_of(stored), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_16_bit_export_rounds_the_weights_and_not_the_thresholds(tmp_path, name, dtype):
    stored, out = random_dit("diffmoe"), tmp_path / "out"
    pipeline_of(stored).save_pretrained(tmp_path / "fp32")
    want = {
        key: values if key.endswith("threshold") else values.to(dtype)
        for key, values in state_of(stored).items()
    }

    assert main(["export", str(tmp_path / "fp32"), "--out", str(out), "--dtype", name]) == 0
    assert {values.dtype for values in want.values()} == {dtype, torch.float32}
    torch.testing.assert_close(load_file(out / "transformer" / WEIGHTS_FILE), want, rtol=0, atol=0)
    widened = {key: values.float() for key, values in want.items()}
    for model in load_model(out), MoEDiffPipeline.from_pretrained(out).transformer:
        torch.testing.assert_close(model.state_dict(), widened, rtol=0, atol=0)


def test_weights_beyond_fp16_and_16_bit_adapters_are_refused(tmp_path, capsys):
    stored = random_dit("dense")
    large = replace(stored, read=lambda *place: 1e6 * stored.read(*place))
    pipeline_of(large).save_pretrained(tmp_path / "large")
    command = ["export", str(tmp_path / "large"), "--out", str(tmp_path / "out"), "--dtype", "fp16"]

    assert main(command) == 2
    assert "Use bf16" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main([*command, "--format", "peft"]) == 2
    assert "Leave out --dtype" in capsys.readouterr().err


def test_a_file_that_is_cut_short_while_open_is_reported(tmp_path):
    pipeline_of(random_dit("dense")).save_pretrained(tmp_path)
    stored = open_model(tmp_path)
    (tmp_path / "transformer" / WEIGHTS_FILE).write_bytes(b"")

    with pytest.raises(UserError, match="is damaged: it is cut short"):
        stored.load()
