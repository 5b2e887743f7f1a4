"""Adapters in a model, against the formulas of the papers and against peft's own initialisation."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode

from moediff.adapters.lora.layers import adapters_off, add_adapters
from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.targets import find_targets
from moediff.adapters.lora.weights import initial_weights, merged_weights
from moediff.errors import UserError
from moediff.families.registry import built_in_network
from moediff.kernels.selection import use_kernel
from moediff.recipes.registry import load_recipe_config
from tests.support.kernels import backend, needs_megablocks
from tests.support.lora import random_dit, with_random_adapters
from tests.support.plain import filled

LORA, DORA = LoraSettings(rank=3, alpha=5), LoraSettings(rank=3, alpha=2, dora=True, rslora=True)
PUBLISHED = load_recipe_config("pixart_lora", [], print).lora
INPUTS = (
    torch.randn(4, 1, 8, 8, generator=torch.Generator().manual_seed(0)),
    torch.tensor([10.0, 300, 600, 900]),
    torch.tensor([1, 10, 7, 10]),  # Two null labels, for the unconditional expert.
)


@pytest.fixture(scope="module")
def bases():
    return {"gelu": random_dit("promoe_tc"), "swiglu": random_dit("expert_choice", "model.use_swiglu=true")}


class NewShapes(TorchDispatchMode):
    """Records the shapes of the tensors that are made, leaving out views and padded copies."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.shapes.add(tuple(result.shape))
        return result


def adapted(base, settings, change=with_random_adapters):
    targets = find_targets(base.network.build(), settings.targets)
    read = change(initial_weights(base.read, targets, settings, seed=0))
    return filled(add_adapters(base.network.build(), targets, settings), read), targets, read


def output_and_gradients(output, parameters):
    return [output, *torch.autograd.grad(output.square().sum(), parameters)]


def by_formula(base, model, targets, settings):
    """The output of the plain base in fp64, given weights that are made from `model`'s adapters."""
    plain, weights = base.load().double(), {}
    for target in targets:
        whole = plain.get_parameter(target.weight).detach()
        a = model.get_parameter(target.key("lora_A")).double().view(target.count, settings.rank, -1)
        b = model.get_parameter(target.key("lora_B")).double().view(target.count, -1, settings.rank)
        scale = settings.alpha / settings.rank ** (0.5 if settings.rslora else 1)
        weight = whole.view(target.count, target.rows, -1) + scale * b @ a
        if settings.dora:
            magnitude = model.get_parameter(target.key("lora_magnitude_vector")).view(target.count, -1, 1)
            weight = magnitude * weight / weight.detach().norm(dim=2, keepdim=True)
        weights[target.weight] = weight.view(whole.shape)
    return torch.func.functional_call(plain, weights, (INPUTS[0].double(), *INPUTS[1:])).sample


@pytest.mark.parametrize(
    "kernel",
    [
        "reference",
        "fused_cpu",
        "grouped_mm",
        pytest.param("triton", marks=pytest.mark.slow),
        pytest.param("megablocks", marks=[pytest.mark.slow, needs_megablocks]),
    ],
)
@pytest.mark.parametrize(
    ("activation", "settings"),
    [("gelu", LORA), ("gelu", DORA), ("swiglu", LORA)],
    ids=["lora", "dora", "swiglu"],
)
def test_every_adapter_gets_the_gradient_of_the_formula(bases, kernel, activation, settings):
    model, targets, _ = adapted(bases[activation], settings)
    if kernel == "megablocks":
        backend(kernel)
    use_kernel(model.eval(), kernel)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert len(trained) == len(targets) * (2 + settings.dora)
    assert {"blocks.0.mlp.up", "blocks.1.mlp.shared.down", "blocks.1.mlp.experts.up_weight"} <= {
        target.name for target in targets
    }

    found = output_and_gradients(model(*INPUTS).sample, list(trained.values()))
    wanted = output_and_gradients(
        by_formula(bases[activation], model, targets, settings), list(trained.values())
    )
    for name, got, want in zip(["output", *trained], found, wanted, strict=True):
        assert (got - want).norm() < 2e-5 * want.norm(), name


@pytest.mark.parametrize("kernel", ["fused_cpu", "grouped_mm"])
@pytest.mark.parametrize("settings", [LORA, DORA], ids=["lora", "dora"])
def test_neither_pass_makes_a_merged_stack_or_a_stacks_gradient(bases, kernel, settings):
    model, targets, _ = adapted(bases["gelu"], settings)
    use_kernel(model, kernel)
    stacks = {(each.count, each.rows, each.columns) for each in targets if each.is_stack}
    with NewShapes() as made:
        model(*INPUTS).sample.sum().backward()
    assert (4, 3, 20) in made.shapes  # The gradient of A.
    assert not made.shapes & stacks


@pytest.mark.parametrize("settings", [LORA, DORA], ids=["lora", "dora"])
def test_switched_off_it_is_the_base_and_stays_trainable(bases, settings):
    model, wanted = adapted(bases["gelu"], settings)[0].eval(), bases["gelu"].load()(*INPUTS).sample
    flags, before = [weight.requires_grad for weight in model.parameters()], model(*INPUTS).sample
    with adapters_off(model):
        torch.testing.assert_close(model(*INPUTS).sample, wanted)
        assert [weight.requires_grad for weight in model.parameters()] == flags
    assert torch.equal(model(*INPUTS).sample, before)
    assert (before - wanted).norm() > 0.05 * wanted.norm()


@pytest.mark.parametrize("settings", [LORA, DORA], ids=["lora", "dora"])
def test_a_new_adapter_changes_nothing_even_where_the_base_has_rows_of_zeros(bases, settings):
    def read(name, start, stop):
        is_zeroed = name.endswith(("head.linear.weight", "experts.up_weight"))
        return bases["gelu"].read(name, start, stop) * (torch.arange(start, stop) >= 40 * is_zeroed)

    base = replace(bases["gelu"], read=read)
    model = adapted(base, settings, change=lambda read: read)[0].eval()
    output = model(*INPUTS).sample
    torch.testing.assert_close(output, base.load()(*INPUTS).sample)
    output.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize(("init", "pefts_name"), [("gaussian", "gaussian"), ("kaiming", True)])
def test_it_starts_as_peft_would(bases, init, pefts_name):
    layers = ("patch_embedding", "timestep_embedding.up")
    settings = LoraSettings(rank=512, targets=layers, init=init, dora=True)
    ours = adapted(bases["gelu"], settings, change=lambda read: read)[0].state_dict()
    torch.manual_seed(0)
    config = LoraConfig(r=512, target_modules=list(layers), init_lora_weights=pefts_name, use_dora=True)
    for name, want in inject_adapter_in_model(config, bases["gelu"].load()).state_dict().items():
        if "lora_A" in name:
            levels = torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98])
            assert (ours[name].quantile(levels) - want.quantile(levels)).abs().max() < 0.2 * want.std()
        else:
            torch.testing.assert_close(ours[name], want)


def test_ranges_are_parts_of_the_whole_and_follow_seed_name_and_expert(bases):
    base = bases["gelu"]
    model, targets, _ = adapted(base, DORA)
    first, other = (initial_weights(base.read, targets, DORA, seed) for seed in (0, 1))
    merged = merged_weights(base.read, with_random_adapters(first), targets, DORA)
    for read, state in ((first, model.state_dict()), (merged, base.load().state_dict())):
        for name, tensor in state.items():
            size = tensor.numel()
            start, stop = size // 3, size - size // 7
            assert torch.equal(read(name, start, stop), read(name, 0, size)[start:stop]), name

    routed, lone = (
        f"blocks.1.mlp.{owner}.adapters.up_weight.lora_A" for owner in ("experts", "unconditional")
    )
    matrices = [first(routed, 0, 60), first(routed, 60, 120), first(lone, 0, 60), other(routed, 0, 60)]
    assert len({matrix.sum().item() for matrix in matrices}) == 4


@pytest.mark.parametrize("wanted", [None, PUBLISHED.targets], ids=["default", "published"])
def test_pixart_xl_has_the_published_adapters(wanted):
    architecture = {"sample_size": 16, "caption_channels": 4096, "use_additional_conditions": False}
    model = built_in_network("PixArtTransformer2DModel", architecture).build()
    assert model.num_parameters() == 610_856_096
    targets = find_targets(model, wanted)
    assert len(targets) == 287
    if wanted:
        add_adapters(model, targets, PUBLISHED)
        assert model.num_parameters(only_trainable=True) == 13_765_376
        assert all(weight.is_meta for weight in model.parameters())


def test_routers_stay_frozen_and_a_target_that_matches_nothing_is_refused():
    model = random_dit("diffmoe").network.build()
    assert not any("router" in target.name for target in find_targets(model, None))
    assert [target.name for target in find_targets(model, ["experts.up_weight", "0.attention.qkv"])] == [
        "blocks.0.attention.qkv",
        "blocks.1.mlp.experts.up_weight",
    ]
    for wrong in ("to_q", "kv", "attention", "label_embedding", ""):
        with pytest.raises(UserError, match=rf"(?s)'{wrong}', which matches no layer.* attention\.qkv, "):
            find_targets(model, ["qkv", wrong])
    for wrong in ("router", "router.weight", "predictor.0"):
        with pytest.raises(UserError, match="routers stay frozen"):
            find_targets(model, [wrong])


@pytest.mark.slow
def test_compiled_blocks_give_the_same_gradients(bases):
    model = adapted(bases["gelu"], DORA)[0].train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    wanted = output_and_gradients(model(*INPUTS).sample, trained)
    model.compile_blocks()
    for got, want in zip(output_and_gradients(model(*INPUTS).sample, trained), wanted, strict=True):
        assert (got - want).norm() < 2e-5 * want.norm()
