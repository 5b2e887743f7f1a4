import re

import pytest

from moediff.config.loading import load_config
from moediff.engine.plan import plan_run
from moediff.errors import UserError
from moediff.recipes.denoise.presets import PretrainConfig


def layout(ranks, *overrides, name="promoe_xl"):
    config = load_config(PretrainConfig, name, overrides)
    return plan_run(config, config.model.moe, ranks).layout


@pytest.mark.parametrize(
    ("ranks", "micro_batch", "span"), [(4, 64, 1), (8, 32, 2), (32, 8, 8), (64, 4, 16), (128, 2, 32)]
)
def test_promoe_xl_fits_unedited(ranks, micro_batch, span):
    got = layout(ranks)
    assert (got.global_batch, got.routing_group, got.accumulation) == (256, 64, 1)
    assert (got.micro_batch, got.ranks_per_group) == (micro_batch, span)


def test_promoe_xl_on_48_ranks_names_batches_that_work():
    with pytest.raises(UserError, match="multiples of 192, such as 192 or 384"):
        layout(48)
    assert [layout(48, f"train.global_batch_size={batch}").micro_batch for batch in (192, 384)] == [4, 8]


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (6, [], "ranks (6) and the number of routed experts (12).\nValues that work: 1, 2, 3 or 6."),
        (8, ["parallel.expert_parallel=8"], "Values that work: 1, 2 or 4."),
        (4, ["model.preset=dit_s"], "has no experts"),
        (4, ["train.global_batch_size=8"], "train.routing_group_size to 1, 2, 4 or 8"),
        (4, ["train.micro_batch_size=48"], "does not divide a rank's share of the batch (64)"),
        (4, ["train.micro_batch_size=8"], "cannot span accumulation steps.\nValues that work: 16, 32 or 64."),
    ],
)
def test_refusals_name_the_values_that_work(ranks, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        layout(ranks, *overrides)


@pytest.mark.parametrize("name", ["dit_s", "ecdit_l_e8"])
def test_models_without_group_statistics_split_anywhere(name):
    assert layout(4, "train.micro_batch_size=1", name=name).accumulation == 64


@pytest.mark.parametrize("group", [1, 6, 64, 96])
def test_automatic_micro_batch_keeps_each_group_within_one_accumulation_step(group):
    for ranks in (1, 2, 3, 4, 6, 16, 48):
        got = layout(
            ranks,
            "parallel.expert_parallel=1",
            "train.global_batch_size=192",
            f"train.routing_group_size={group}",
        )
        assert got.global_batch == 192
        assert got.micro_batch * got.ranks_per_group == group
        assert ranks % got.ranks_per_group == 0
