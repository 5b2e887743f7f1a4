"""Every model's step on the meta device, where a stray CPU tensor fails as it would on a GPU."""

from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.engine.zero import internals, sequence
from moediff.kernels.selection import use_kernel
from moediff.moe.context import RoutingContext
from moediff.moe.layer import moe_layers
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.bench.meters import tensors_in
from tests.support import conditional, lcm, lora, pixel, text
from tests.support.runs import FAMILIES, tiny_config

SAMPLES, RANKS = 4, 4


class OneDevice(TorchDispatchMode):
    """The meta device and the fake group both let some CPU tensors through, which CUDA and NCCL refuse."""

    collectives = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = list(tensors_in((args, kwargs)))
        is_collective = operation.namespace == "c10d"
        stray = [each for each in tensors if not each.is_meta and (each.dim() or is_collective)]
        if stray and (is_collective or any(each.is_meta for each in tensors)):
            raise RuntimeError(f"{operation} was given a CPU tensor")
        self.collectives += is_collective
        if operation is torch.ops.aten._grouped_mm.default:  # Its meta kernel takes only bf16.
            return operation(args[0].bfloat16(), args[1].bfloat16(), *args[2:]).to(args[0].dtype)
        return operation(*args, **(kwargs or {}))


def made_up_values(tensor, read=torch.Tensor.tolist):
    """The one read of a split layer: a row for every expert from every rank, and some null samples."""
    return [1] * len(tensor) if tensor.is_meta else read(tensor)


@pytest.fixture
def world():
    if dist.is_initialized():  # A command that an earlier test made fail has left its group.
        dist.destroy_process_group()
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=RANKS)
    yield dist.group.WORLD
    dist.destroy_process_group()


def take_step(recipe, prepare=lambda model: None, routing=None):
    """Forward and backward. Returns the number of collectives."""

    def on_meta(module):
        use_kernel(module, "grouped_mm")
        return module.to("meta")

    model = on_meta(recipe.build_model()).train()
    frozen = {name: on_meta(source.module).eval() for name, source in job_of(recipe).frozen_models.items()}
    average = on_meta(recipe.build_model()).eval()
    models = Models(model, model, frozen, average, [average, *frozen.values()])
    prepare(model)
    batch = ExampleStream(recipe.examples, 0).batch(range(SAMPLES))
    batch = {name: values.to("meta") for name, values in batch.items()}
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "autocast", lambda *_, **__: nullcontext()))
        stack.enter_context(patch.object(torch.Tensor, "tolist", made_up_values))
        if vae := recipe.data.vae:
            vae.module.to("meta")
        watch = stack.enter_context(OneDevice())
        result = job_of(recipe).losses(models, batch, routing or RoutingContext(step=0))
        sum(result.losses.values()).backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    assert all(each is not None and each.is_meta for each in gradients)
    assert all(each.is_meta for part in result for each in part.values())
    return watch.collectives


def dit_recipe(family, *overrides):
    return DenoisingRecipe.from_config(tiny_config("unused", family, "model.depth=2", *overrides))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_alone(family):
    assert take_step(dit_recipe(family)) == 0


@pytest.mark.parametrize("family", list(FAMILIES)[1:])
def test_each_family_with_split_experts_and_a_routing_group_over_ranks(world, family):
    def split(model):
        for layer in moe_layers(model):
            layer.split_experts(world)

    routing = RoutingContext(SAMPLES * RANKS, world, step=0)
    assert take_step(dit_recipe(family), split, routing) >= 5


def test_a_sequence_group(world):
    internals.adopt_process_group()
    with patch.object(sequence, "neighbours", lambda size: world):
        group = sequence.sequence_group(RANKS)
    recipe = dit_recipe("promoe_tc", "model.num_heads=4")
    assert take_step(recipe, lambda model: model.configure_sequence_parallel(group)) > 0


@pytest.mark.parametrize("objective", ["{kind: ddpm}", "{kind: edm}"])
def test_the_other_objectives_and_the_pixel_unet(objective):
    assert take_step(dit_recipe("dense", f"objective={objective}", "model.learn_sigma=false")) == 0
    assert take_step(pixel.pixel_recipe("unused", f"objective={objective}")) == 0


def test_adapters_and_distillation_on_a_dit(tmp_path):
    base = lcm.save_teacher(tmp_path / "base", "promoe_tc")
    assert take_step(lora.lora_recipe("unused", base)) == 0
    assert take_step(lcm.lcm_recipe("unused", base)) == 0
    assert take_step(lcm.lcm_recipe("unused", base, "recipe=lcm_lora")) == 0
    shades = conditional.EDGES | {"encoder": {"kind": "identity"}, "mode": "only_self", "optimize": True}
    file = conditional.write_config(tmp_path / "shades.yaml", base, {"shades": shades})
    assert take_step(conditional.recipe_of(file)) == 0


@pytest.mark.parametrize("save", [text.save_tiny_pixart, text.save_tiny_sd, text.save_tiny_sdxl])
def test_the_models_that_read_captions(tmp_path, save):
    save(tmp_path / "base")
    text.save_captioned_folder(tmp_path / "images")
    recipe = lora.lora_recipe(tmp_path / "run", tmp_path / "base", *lora.captioned(tmp_path / "images"))
    with torch.no_grad():  # The text encoder is no part of the model, and reads its tokens on the host.
        condition = recipe.condition(ExampleStream(recipe.examples, 0).batch(range(SAMPLES)))
    moved = {name: values.to("meta") for name, values in condition.items()}
    recipe.condition = lambda _: moved
    assert take_step(recipe) == 0


def test_a_planted_cpu_tensor_is_caught(world):
    def plant(hook):
        return lambda model: model.head.register_forward_hook(hook)

    for hook in (
        lambda _, __, output: output.index_select(0, torch.arange(SAMPLES)),
        lambda *_: dist.all_reduce(torch.zeros(())),
    ):
        with pytest.raises(RuntimeError, match="was given a CPU tensor"):
            take_step(dit_recipe("dense"), plant(hook))
