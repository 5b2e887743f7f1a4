"""LightningDiT's direction loss."""

import numpy as np
import pytest
import torch

from moediff.data.stream import collate
from moediff.diffusion.config import DiffMoEFlowConfig, FlowConfig
from moediff.diffusion.flow import Flow
from moediff.errors import UserError
from tests.support.runs import RandomWeightsRecipe, tiny_config

TIME = torch.tensor([0.2, 0.7])


def draws():
    random = np.random.default_rng(0)
    return [random.standard_normal((2, channels, 4, 5), dtype=np.float32) for channels in (3, 3, 6)]


def cosine(first, second):
    return np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second))


@pytest.mark.parametrize("over", ["channels", "sample"])
@pytest.mark.parametrize(("schema", "sign"), [(FlowConfig, 1), (DiffMoEFlowConfig, -1)])
def test_the_loss_is_one_minus_the_cosine(schema, sign, over):
    data, noise, output = draws()
    wanted = []
    for predicted, true in zip(output[:, :3], sign * (noise - data), strict=True):
        by_pixel = [cosine(predicted[:, y, x], true[:, y, x]) for y, x in np.ndindex(4, 5)]
        wanted.append(0.5 * (1 - (np.mean(by_pixel) if over == "channels" else cosine(predicted, true))))

    arguments = *map(torch.from_numpy, (output, data, noise)), TIME
    errors = Flow(schema(direction_loss=0.5, direction_over=over)).errors(*arguments)
    np.testing.assert_allclose(errors.pop("direction"), wanted, rtol=1e-5)
    torch.testing.assert_close(errors, Flow(schema()).errors(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("over", ["channels", "sample"])
def test_a_zero_output_has_a_moderate_gradient_in_fp16(over):
    data, noise, _ = map(torch.from_numpy, draws())
    output = torch.zeros_like(data, dtype=torch.float16, requires_grad=True)
    loss = Flow(FlowConfig(direction_loss=1, direction_over=over)).errors(output, data, noise, TIME)
    (gradient,) = torch.autograd.grad(loss["direction"].sum(), output)

    assert loss["direction"].tolist() == [1, 1]
    assert (gradient * (noise - data) <= 0).all()
    norms = gradient.float().flatten(1).norm(dim=1)
    torch.testing.assert_close(norms, torch.full((2,), 1000 / 20**0.5), rtol=1e-3, atol=0)


def test_the_keys_are_stored_only_if_they_are_set():
    assert not {"direction_loss", "direction_over"} & FlowConfig().model_dump().keys()
    config = FlowConfig(direction_loss=1, direction_over="sample")
    assert FlowConfig(**config.model_dump()) == config


def test_one_channel_needs_the_cosine_over_the_sample():
    with pytest.raises(UserError, match=r"Set objective\.direction_over=sample"):
        tiny_config("unused", "dense", "objective.direction_loss=1")
    tiny_config("unused", "dense", "objective.direction_loss=1", "objective.direction_over=sample")


def test_a_recipe_trains_on_the_loss_and_leaves_it_out_of_the_held_out_loss():
    def losses(*overrides):
        config = tiny_config("unused", "dense", "validation.samples=4", *overrides)
        recipe = RandomWeightsRecipe.from_config(config)
        model, batch = recipe.build_model().eval(), collate([recipe.held_out_example(0)])
        model.load_state_dict(recipe.initial_state(), assign=True)
        return recipe.losses(model, batch), recipe.held_out_losses(model, batch)

    off, held_out_off = losses()
    on, held_out_on = losses("objective.direction_loss=1", "objective.direction_over=sample")
    assert on.pop("direction").requires_grad
    torch.testing.assert_close((on, held_out_on), (off, held_out_off), rtol=0, atol=0)
