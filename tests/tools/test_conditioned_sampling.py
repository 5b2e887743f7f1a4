"""`moediff import` of LoRAdapter's folders, and `moediff sample --condition`."""

import os
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from moediff.adapters.conditional.model import owner_of
from moediff.cli.main import main
from moediff.inference.conditional.generation import conditioned_images
from moediff.inference.conditional.loading import open_adapted
from tests.support.conditional import (
    EDGES,
    recipe_of,
    save_tiny_clip,
    save_tiny_dit,
    save_untrained,
    style,
    write_config,
)
from tests.support.plain import filled
from tests.support.text import save_captioned_folder, save_tiny_sd

CPU = torch.device("cpu")


def save_as_upstream(state, adapter, folder):
    """Spatial layers have 1×1 convolutions. Global ones get two transformations, whose mean is ours."""
    layers, mapper = {}, {}
    for key, values in state.items():
        owner, name = owner_of(key) or (None, "")
        if owner == adapter and name.startswith("mapper."):
            mapper[name.removeprefix("mapper.")] = values
        elif owner == adapter:
            path, part = name.removeprefix("base.").split(".lora.")
            if part.startswith(("gamma", "beta")) and ".conv" in path:
                values = values[..., None, None]
            elif part.startswith(("gamma", "beta")):
                part, values = f"emb_{part}", torch.cat([2 * values, 0 * values])
            layers[f"{path}.{part}"] = values
    folder.mkdir(parents=True)
    torch.save(layers, folder / "lora-checkpoint.pt")
    torch.save(mapper, folder / "mapper-checkpoint.pt")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Two adapters on a Stable Diffusion, as upstream publishes them: each in a folder of its own."""
    folder = tmp_path_factory.mktemp("loradapter")
    adapters = {
        "struct": EDGES | {"mode": "only_res_conv", "optimize": True},
        "style": style(save_tiny_clip(folder / "clip")) | {"mode": "full_attention", "optimize": True},
    }
    file = write_config(
        folder / "run.yaml",
        save_tiny_sd(folder / "base"),
        adapters,
        save_captioned_folder(folder / "three", 3),
    )
    save_captioned_folder(folder / "two", 2, sizes=[(20, 30)], seed=1)
    recipe = recipe_of(file)
    state = filled(recipe.build_model(), recipe.initial_weights()).state_dict()
    torch.save(state, folder / "state.pt")
    save_as_upstream(state, "style", folder / "checkpoint-700/style")
    save_as_upstream(state, "struct", folder / "other/struct")
    assert import_(folder, folder / "run") == 0
    return folder


def import_(place, out, *overrides, source="checkpoint-700"):
    settings = [
        "--config",
        str(place / "run.yaml"),
        f"adapters.struct.init_from={place / 'other'}",
        *overrides,
    ]
    return main(["import", str(place / source), *settings, "--out", str(out)])


def sample(place, out, *arguments, num=1):
    command = ["sample", str(place / "run"), "--out", str(out), f"--num={num}", "--prompt=snow"]
    return main([*command, *map(str, arguments)]) or np.load(out / "samples.npz")["arr_0"]


def both(place, struct="three/0.png", style="two/0.png"):
    return f"--condition=struct={place / struct}", f"--condition=style={place / style}"


def test_an_import_has_the_tensors_of_both_folders(place):
    run = open_adapted(place / "run", CPU)
    torch.testing.assert_close(run.model.state_dict(), torch.load(place / "state.pt"), rtol=0, atol=0)
    assert run.stored.step == 700


def test_a_subset_of_the_layers(place, tmp_path):
    assert import_(place, tmp_path, "adapters.style={mode: only_value, init_subset: true}") == 0
    state, whole = open_adapted(tmp_path, CPU).model.state_dict(), torch.load(place / "state.pt")
    torch.testing.assert_close(state, {key: each for key, each in whole.items() if "to_k.lora_" not in key})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapters.style.mode=only_cross", "stored layers are those of full_attention"),
        ("adapters.style.rank=3", "rank is 3, but the stored one is 2"),
        ("adapters.struct.c_dim=4", "c_dim is 4, but the stored one is 3"),
        ("adapters.struct.mapper=pyramid", "the stored one is pyramid_xl"),
        ("adapters.style.encoder.output=pooled", "vectors of 8 values, but the stored mapper takes 6"),
        ("adapters.style.init_name=look", "Set adapters.style.init_name to style"),
    ],
)
def test_an_import_says_what_the_files_hold(place, tmp_path, capsys, override, message):
    assert import_(place, tmp_path / "out", override) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_odd_files_in_an_upstream_folder(place, tmp_path, capsys):
    source = shutil.copytree(place / "checkpoint-700/style", tmp_path / "style")
    layers = torch.load(source / "lora-checkpoint.pt")
    torch.save({"model.visual_projection.weight": torch.ones(6, 8)}, source / "encoder-checkpoint.pt")
    assert import_(place, tmp_path / "tuned", "adapters.style.encoder.tuned=true", source=source) == 0
    assert (
        open_adapted(tmp_path / "tuned", CPU).model.encoder_style.network.visual_projection.weight.eq(1).all()
    )

    for content, message in (
        (layers, "encoder.tuned must be true"),
        (dict(list(layers.items())[1:]), "lacks one of A, B, gamma and beta"),
        ({"conv_in.weight": torch.ones(2, 2)}, "not a weight of a LoRAdapter layer"),
        ({"a": MakesAFolder(tmp_path / "made")}, "could run code"),
    ):
        torch.save(content, source / "lora-checkpoint.pt")
        assert import_(place, tmp_path / "out", source=source) == 2
        assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "made").exists()


def test_every_structure_is_paired_with_every_style(place, tmp_path):
    images = sample(place, tmp_path / "all", *both(place, "three", "two"), num=12)

    # Sample 9 is the second for the fourth pair.
    alone = sample(place, tmp_path / "one", *both(place, "three/1.png", "two/1.png"), num=10)
    assert [n for n in range(10) if np.abs(images[n] - alone[n].astype(int)).max() <= 1] == [3, 9]
    grid = np.asarray(Image.open(tmp_path / "all/grid.png"))
    assert grid.shape == (4 * 66 + 2, 6 * 66 + 2, 3)
    column = grid[:, 2 + 66 * 3 :: 4][:, :16]
    assert np.array_equal(column[2::4][:16], Image.open(place / "three/1.png"))
    assert np.array_equal(column[2 + 66 * 3 :: 4][:16], images[9])


def test_scale_0_gives_the_base(place, tmp_path):
    command = ["sample", str(place / "base"), "--out", str(tmp_path / "base"), "--num=1", "--prompt=snow"]
    assert main([*command, "--steps=2", "--guidance=2"]) == 0
    base = np.load(tmp_path / "base/samples.npz")["arr_0"]
    assert np.array_equal(
        sample(place, tmp_path / "off", both(place)[0], "--scale=struct=0", "--scale=style=0"), base
    )
    assert not np.array_equal(sample(place, tmp_path / "on", *both(place)), base)
    assert sample(place, tmp_path / "on", *both(place, "three/1.png")) == 2  # It holds other samples.


def test_encoded_conditions_give_the_same_samples(place, tmp_path):
    conditioned = open_adapted(place / "run", CPU).conditioned
    image = torch.from_numpy(np.array(Image.open(place / "three/0.png"))).movedim(-1, 0)[None] / 127.5 - 1
    np.save(tmp_path / "style.npy", conditioned.encode("style", image))
    Image.fromarray(conditioned.encode("struct", image)[0, 0].bool().numpy()).save(tmp_path / "edges.png")

    files = f"--encoded=style={tmp_path / 'style.npy'}", f"--encoded=struct={tmp_path / 'edges.png'}"
    wanted = sample(place, tmp_path / "images", *both(place, style="three/0.png"))
    assert np.array_equal(sample(place, tmp_path / "encoded", *files), wanted)


def test_guidance_follows_cfg_and_the_prompt_can_be_withheld(place):
    _, model, conditioned, maker = open_adapted(place / "run", CPU)
    calls, image = [], torch.rand(1, 3, 16, 16)
    model.register_forward_pre_hook(lambda _, __, options: calls.append(options), with_kwargs=True)
    features = {name: conditioned.encode(name, image) for name in ("struct", "style")}
    condition = maker.conditioning.encode(["snow"], maker.shape, CPU)

    conditioned_images(maker, conditioned, condition, features, maker.noises(0, [0]), withheld_steps=1)

    grey, null = conditioned.encode("style", 0 * image), maker.conditioning.null(condition)["caption"]
    for call, caption in zip(calls, (null, condition["caption"]), strict=True):
        assert torch.equal(call["features"]["style"], torch.cat([features["style"], grey]))
        assert torch.equal(call["features"]["struct"], torch.cat([features["struct"]] * 2))
        assert torch.equal(call["encoder_hidden_states"], torch.cat([caption, null]))


def test_a_controlnet_acts_as_in_diffusers_pipeline(place, tmp_path):
    reference = diffusers.StableDiffusionPipeline.from_pretrained(place / "base")
    torch.manual_seed(0)
    controlnet = diffusers.ControlNetModel.from_unet(
        reference.unet, conditioning_embedding_out_channels=(4, 4)
    )
    for parameter in controlnet.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    controlnet.save_pretrained(tmp_path / "net")
    assert (
        import_(
            place,
            tmp_path / "run",
            f"controlnet={{path: {tmp_path / 'net'}, encoder: {{kind: canny}}, scale: 0.7}}",
        )
        == 0
    )
    _, model, conditioned, _ = open_adapted(tmp_path / "run", CPU)
    edges = conditioned.encode("controlnet", torch.rand(1, 3, 16, 16) * 2 - 1)
    x, text, first = torch.randn(1, 4, 8, 8), torch.randn(1, 12, 16), []

    pipeline = diffusers.StableDiffusionControlNetPipeline(
        **reference.components, controlnet=controlnet, requires_safety_checker=False
    )
    pipeline.unet.register_forward_hook(lambda _, inputs, output: first.append((inputs[1], output[0])))
    pipeline(
        prompt_embeds=text,
        image=edges,
        latents=x,
        num_inference_steps=1,
        guidance_scale=1,
        controlnet_conditioning_scale=0.7,
    )

    t, wanted = first[0]
    torch.testing.assert_close(
        conditioned.given({"controlnet": edges})(x, timestep=t, encoder_hidden_states=text).sample, wanted
    )
    assert not torch.allclose(model.base(x, t, text).sample, wanted, atol=1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "style has no condition"),
        (["--condition=stlye=x"], "Name struct or style"),
        (["--condition=struct=x"], "names an adapter twice"),
        (["--condition=style={place}/three"], "3 combinations"),
        (["--condition=style={place}/base"], "has no images"),
        (["--condition=style={place}/two/0.txt"], "it is no JPEG"),
        (["--encoded=style={place}/two/0.png"], "give a .npy file"),
        (["--scale=style=nan"], "lora_scale should be a finite number"),
        (["--encoder=struct=x"], "has no weights"),
        (["--scale=style=0", "--class=3"], "Use --prompt"),
        (["--scale=style=0", "--guide={place}/base"], "takes no guide"),
    ],
)
def test_mistakes_in_sampling(place, tmp_path, capsys, arguments, message):
    assert (
        sample(place, tmp_path / "out", both(place)[0], *(each.format(place=place) for each in arguments))
        == 2
    )
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()


def test_classes_of_a_dit_take_turns(place, tmp_path, capsys):
    adapters = {"edges": EDGES | {"mode": "only_self", "optimize": True}}
    recipe = recipe_of(write_config(tmp_path / "run.yaml", save_tiny_dit(tmp_path / "base"), adapters))
    command = [
        "--out",
        str(tmp_path / "out"),
        "--num=6",
        f"--condition=edges={place / 'two'}",
        "--class=7",
        "--class=2",
    ]
    assert main(["sample", str(save_untrained(recipe, tmp_path / "run")), *command]) == 0
    assert np.load(tmp_path / "out/samples.npz")["arr_1"].tolist() == [7, 7, 2, 2, 7, 7]
    assert main(["sample", str(tmp_path / "base"), *command]) == 2
    assert "has no conditional adapters" in " ".join(capsys.readouterr().err.split())


def test_a_run_of_format_1_still_gives_its_images(tmp_path):
    """It has a trained and a frozen adapter. Its base and its encoder are not where it recorded them."""
    folder = Path(__file__).with_name("adapters-version-1")
    command = [
        "sample",
        str(folder / "run"),
        "--out",
        str(tmp_path),
        "--num=2",
        "--base",
        str(folder / "base"),
    ]
    for name in ("trained", "frozen"):
        command += [f"--condition={name}={folder / 'condition.png'}", f"--encoder={name}={folder / 'clip'}"]
    assert main(command) == 0
    assert (
        np.abs(np.load(tmp_path / "samples.npz")["arr_0"] - np.load(folder / "images.npy").astype(int)).max()
        <= 1
    )
