import shutil
import weakref
from dataclasses import replace

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from moediff.data.config import TextEncoderConfig
from moediff.data.encoders import text as encoder
from moediff.data.encoders.encodings import T5
from moediff.errors import UserError
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from tests.support.text import save_tiny_pixart, save_tiny_sd, save_tiny_sdxl

CPU, SHAPE = torch.device("cpu"), (4, 6, 8)
PROMPTS = [' A "Red" fox/🦊 ', "", "far too long " * 20]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("pipelines")
    return {
        # diffusers' own pipeline gives micro-conditions at this size only.
        "pixart": save_tiny_pixart(home / "pixart", sample_size=128, use_additional_conditions=None),
        "sd": save_tiny_sd(home / "sd"),
        "sdxl": save_tiny_sdxl(home / "sdxl"),
    }


@pytest.fixture(scope="module")
def pixart(folders):
    return open_model(folders["pixart"])


class Called(Exception):
    pass


def first_call(module, run):
    """What `run` first tells the network, beside the sample and the timestep."""

    def stop(_module, _arguments, options):
        raise Called(options)

    with module.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(Called) as called:
        run()
    names = ("encoder_hidden_states", "encoder_attention_mask", "added_cond_kwargs")
    return {
        name: value for name, value in called.value.args[0].items() if name in names and value is not None
    }


@pytest.mark.parametrize("family", ["pixart", "sd", "sdxl"])
def test_networks_get_the_same_conditions_as_in_diffusers_own_pipelines(folders, family):
    reference = diffusers.DiffusionPipeline.from_pretrained(folders[family], low_cpu_mem_usage=False)
    network = reference.transformer if family == "pixart" else reference.unet
    options = {"clean_caption": False, "use_resolution_binning": False} if family == "pixart" else {}
    wanted = first_call(network, lambda: reference(PROMPTS, height=16, width=24, guidance_scale=3, **options))

    maker = replace(image_maker_of(open_model(folders[family]), network, CPU), shape=(4, 8, 12))
    condition = maker.conditioning.encode(PROMPTS, maker.shape, CPU)
    null = maker.conditioning.null(condition)
    both = {name: torch.cat([null[name], condition[name]]) for name in condition}
    found = first_call(network, lambda: maker.conditioning.predict(network, None, None, both))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)
    assert maker.images(PROMPTS, maker.noises(0, range(3))).shape == (3, 16, 24, 3)


def test_constants_serve_their_prompts_with_no_encoder(pixart):
    online = pixart.network.conditioning(pixart.usage.text_encoder, {})
    offline = pixart.network.conditioning(TextEncoderConfig(), online.prepare(PROMPTS, CPU))
    wanted, found = (one.encode(PROMPTS, SHAPE, CPU) for one in (online, offline))
    torch.testing.assert_close([found, offline.null(found)], [wanted, online.null(wanted)], rtol=0, atol=0)
    with pytest.raises(UserError, match="--text-encoder"):
        offline.encode(["another"], SHAPE, CPU)


def test_the_null_caption_may_come_from_a_file(pixart, tmp_path):
    caption, mask = torch.randn(5, 16), torch.tensor([1, 0, 0, 0, 0])
    save_file({"null_caption": caption, "null_mask": mask}, tmp_path / "ours.safetensors")
    theirs = {"uncond_prompt_embeds": caption[None], "uncond_prompt_embeds_mask": mask[None]}
    torch.save(theirs, tmp_path / "theirs.pth")
    torch.save({"uncond_prompt_embeds": print}, tmp_path / "code.pth")

    def constants(name, **keys):
        config = TextEncoderConfig(null_caption=name and str(tmp_path / name), **keys)
        return pixart.network.conditioning(config, {}).prepare([], CPU)

    for name in ("ours.safetensors", "theirs.pth"):
        torch.testing.assert_close(constants(name), {"null_caption": caption, "null_mask": mask})
    with pytest.raises(UserError, match="holds 5 tokens of width 16"):
        constants("theirs.pth", max_length=6)
    with pytest.raises(UserError, match="Weights only load failed"):
        constants("code.pth")
    with pytest.raises(UserError, match=r"no null caption.*text_encoder\.null_caption"):
        constants(None)


def test_a_caption_is_encoded_once_and_alike_in_any_company(pixart, monkeypatch):
    loaded, calls = encoder.TextEncoder(T5, pixart.usage.text_encoder, CPU), []
    loaded.modules[0].register_forward_hook(lambda *_: calls.append(1))

    def encode(*texts):
        return loaded(torch.tensor([loaded.tokenize(text).tolist() for text in texts]).numpy())["caption"]

    first = encode("a", "b", "a")
    assert torch.equal(encode("b", "a"), first[1:])
    assert len(calls) == 2
    monkeypatch.setattr(encoder, "MEMO_BYTES", first[0].nbytes)
    encode("c")
    assert torch.equal(encode("d", "e", "a")[2], first[0])
    assert len(calls) == 6


def test_an_encoder_goes_with_its_last_reference(pixart):
    loaded = encoder.TextEncoder(T5, pixart.usage.text_encoder, CPU)
    loaded(loaded.tokenize("a")[None])
    reference = weakref.ref(loaded)
    del loaded
    assert reference() is None


def test_a_wrong_encoder_is_refused(folders, pixart, tmp_path):
    def load(path, network=pixart.network, **keys):
        return network.conditioning(TextEncoderConfig(path=str(path), **keys), {}).encoder(CPU)

    right = load(folders["pixart"])
    right.modules[0].half().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="Cannot load the text encoder"):
        load(tmp_path)
    shutil.copytree(folders["pixart"] / "tokenizer", tmp_path, dirs_exist_ok=True)
    assert load(tmp_path, fingerprint=right.fingerprint).length == 120
    with pytest.raises(UserError, match="is not the text encoder that the model"):
        load(tmp_path, fingerprint="0123")
    with pytest.raises(UserError, match="makes features of width 16, but the model reads 4096"):
        load(tmp_path, pixart.network.with_arguments(caption_channels=4096))
    with pytest.raises(UserError, match="holds a CLIPTextModel, or"):
        load(tmp_path, open_model(folders["sd"]).network)
