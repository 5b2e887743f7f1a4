"""Layers, mappers, modes and a whole training pass, against results recorded from LoRAdapter."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from safetensors import safe_open
from torch import nn

from moediff.adapters.conditional.config import AdapterConfig
from moediff.adapters.conditional.layers import Update
from moediff.adapters.conditional.mappers import PyramidMapper, VectorMapper
from moediff.adapters.conditional.model import AdaptedModel, owner_of
from moediff.adapters.conditional.targets import targets_of
from moediff.convert.upstream.loradapter import convert_layer, read_adapter
from moediff.diffusion.config import DdpmConfig
from moediff.diffusion.sampling import make_objective
from moediff.errors import UserError

VECTORS = Path(__file__).parents[1] / "parity/conditional-lora"


def vectors(name):
    with safe_open(VECTORS / f"{name}.safetensors", "pt") as file:
        metadata = {key: json.loads(text) for key, text in file.metadata().items() if key != "upstream"}
        return {key: file.get_tensor(key) for key in file.keys()}, metadata  # noqa: SIM118


def under(prefix, tensors):
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def assert_matches(got, wanted, tolerance=1e-5):
    assert got.shape == wanted.shape
    assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


def formula_weights(module):
    state = {}
    for k, (name, tensor) in enumerate(sorted(module.state_dict().items()), 1):
        i = torch.arange(1, tensor.numel() + 1)
        u = ((i * (i + 7919 * k) % 10007).double() / 10007 - 0.5).view(tensor.shape)
        vector = 0.2 * u + name.endswith("weight")
        state[name] = (6 * u / math.sqrt(tensor[0].numel()) if tensor.dim() > 1 else vector).float()
    return state


def filled(module):
    module.load_state_dict(formula_weights(module))
    return module


def adapter(mode, rank=2, c_dim=4, mapper="vector"):
    encoder = {"kind": "vision", "path": "unused"} if mapper == "vector" else {"kind": "identity"}
    return AdapterConfig(encoder=encoder, mapper=mapper, mode=mode, rank=rank, c_dim=c_dim, optimize=True)


@pytest.mark.parametrize(
    "case", ["linear_global", "linear_multi", "linear_tokens", "conv_global", "conv_spatial"]
)
def test_layers(case):
    tensors, metadata = vectors("layers")
    settings, tensors = metadata["cases"][case], under(f"{case}.", tensors)
    layer = nn.Conv2d(6, 7, 3, padding=1) if "conv" in case else nn.Linear(10, 12, bias=False)
    layer.load_state_dict(under("param.W.", tensors))
    stored = {key.removeprefix("emb_").removesuffix(".weight"): key for key in under("grad.", tensors)}
    leaves = {part: tensors[f"param.{key}"].requires_grad_() for part, key in stored.items()}
    update = Update(layer, len(layer.weight), len(leaves["A"]), 5, settings.get("lora_scale", 1))
    x, given = tensors["x"].requires_grad_(), tensors.get("cond", tensors.get("cond.1")).requires_grad_()
    condition = given.movedim(1, -1) if given.dim() == 4 else given.view(2, 1, -1, 5)

    weights = {f"{part}.weight": values for part, values in convert_layer(leaves).items()}
    output = layer(x) + torch.func.functional_call(update, weights, (x, condition), strict=True)
    output.backward(tensors["grad_out"])

    assert_matches(output, tensors["out"])
    assert_matches(x.grad, tensors["grad_x"])
    assert_matches(given.grad, tensors["grad_cond"])
    for part, key in stored.items():
        assert_matches(leaves[part].grad, tensors[f"grad.{key}"])


def test_mappers():
    tensors, metadata = vectors("mappers")
    vector = VectorMapper(9, 5)
    vector.load_state_dict(under("vector.param.", tensors))
    assert_matches(vector(tensors["vector.x"])[0].flatten(1), tensors["vector.out"])

    for case, kind, levels in (
        ("pyramid15", "pyramid", 4),
        ("tokens15", "pyramid", 4),
        ("pyramidxl", "pyramid_xl", 3),
    ):
        mapper = filled(PyramidMapper(kind, 4, range(levels)))
        assert {name: list(each.shape) for name, each in mapper.state_dict().items()} == metadata["shapes"][
            case
        ]
        assert torch.equal(mapper.down[0].weight, tensors[f"{case}.check.down.0.weight"])
        outputs = mapper(tensors["image"])
        for level in range(levels):
            got = outputs[level].flatten(1, 2) if case == "tokens15" else outputs[level].movedim(-1, 1)
            assert_matches(got, tensors[f"{case}.out.{level}"])


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_training_pass_with_two_adapters_read_from_upstream_files(tmp_path, recomputes):
    tensors, metadata = vectors("unet")
    model = AdaptedModel(filled(UNet2DConditionModel(**metadata["unet_config"])))
    model.add_adapter("style", adapter("only_cross", c_dim=5), width=9)
    model.add_adapter("struct", adapter("only_res_conv", mapper="pyramid"))
    stored = {}
    for name in ("style", "struct"):
        (tmp_path / name).mkdir()
        torch.save(under(f"{name}.", tensors), tmp_path / name / "lora-checkpoint.pt")
        torch.save(
            formula_weights(getattr(model, f"mapper_{name}")), tmp_path / name / "mapper-checkpoint.pt"
        )
        stored |= {(name, key): values for key, values in read_adapter(tmp_path / name).items()}
    state = {
        key: stored.pop(owner_of(key)) if owner_of(key) else each for key, each in model.state_dict().items()
    }
    assert not stored
    model.load_state_dict(state, assign=True)
    if recomputes:
        model.enable_gradient_checkpointing()

    objective = make_objective(DdpmConfig(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"))
    noised = tensors["latents"], tensors["noise"], tensors["timesteps"].float()
    x, t = objective.model_inputs(*noised)
    structure = F.interpolate(tensors["structure_image_small"], scale_factor=4)
    output = model(
        x, t, tensors["text"], features={"style": tensors["style_features"], "struct": structure}
    ).sample
    with torch.no_grad():  # A call before the backward pass must not change what that recomputes.
        assert_matches(model(x, t, tensors["text"], features={}).sample, tensors["base_out"], 5e-5)
    loss = objective.errors(output, *noised)["mse"].mean()
    loss.backward()

    for got, key in ((x, "noisy"), (output, "out"), (loss, "loss")):
        assert_matches(got, tensors[key], 5e-5)
    names = {
        "mid_block.attentions.0.transformer_blocks.0.attn2.to_v.emb_gamma": (
            "base.mid_block.attentions.0.transformer_blocks.0.attn2.to_v.lora_style.gamma"
        ),
        "up_blocks.2.resnets.1.conv1.A": "base.up_blocks.2.resnets.1.conv1.lora_struct.A",
        "struct_mapper.down.0": "mapper_struct.down.0",
        "struct_mapper.out3.0": "mapper_struct.out3.0",
        "style_mapper.ls.0": "mapper_style.ls.0",
    }
    for theirs, ours in names.items():
        assert_matches(model.get_submodule(ours).weight.grad, tensors[f"grad.{theirs}.weight"], 5e-4)


@pytest.mark.parametrize("base", ["sd15", "sdxl"])
def test_modes_at_full_size(base):
    recorded = json.loads((VECTORS / "targets.json").read_text())[base]
    with torch.device("meta"):
        model = AdaptedModel(UNet2DConditionModel(**recorded["unet_config"]))
    layers = {mode: set(each["layers"]) for mode, each in recorded["modes"].items()}
    for mode, each in recorded["modes"].items():
        assert {target.path: target.depth for target in targets_of(model.base, mode)} == each["layers"]
    # These three crash upstream, or match nothing.
    for mode, wanted in {
        "full": layers["full_attention"] | layers["only_conv"],
        "no_cross": layers["only_self"] | layers["only_conv"],
        "only_value": {path for path in layers["full_attention"] if path.endswith("to_v")},
    }.items():
        assert {target.path for target in targets_of(model.base, mode)} == wanted

    wanted = {mode: each["parameters"] for mode, each in recorded["modes"].items()}
    for mode, each in recorded["modes"].items():  # All at once, so most layers carry several.
        model.add_adapter(mode, adapter(mode, each["rank"], each["c_dim"]), width=1)
    if base == "sd15":
        model.add_adapter("tokens", adapter("only_self", 0.2, 128, "pyramid"))
        wanted["tokens"] = 11_190_272
        with pytest.raises(UserError, match="b-lora_style, which matches no layer"):
            model.add_adapter("none", adapter("b-lora_style"), width=1)
    counts = Counter()
    for name, parameter in model.base.named_parameters(prefix="base"):
        if parameter.requires_grad:
            counts[owner_of(name)[0]] += parameter.numel()
    assert counts == wanted
