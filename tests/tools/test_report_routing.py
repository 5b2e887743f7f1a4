"""The report's tables and maps, against a count that calls no router."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import ImageColor
from torch.nn.modules.module import register_module_forward_pre_hook

from moediff.models.dit import DiT
from moediff.moe.layer import MoELayer
from moediff.tools.report.maps import COLOURS
from tests.support.report import report, save_run

NULL, GROUP = 10, 8


class Visit(NamedTuple):
    level: str
    label: int
    takers: list  # For each patch, its experts, the strongest first.


def choose_by_hand(layer, tokens, labels):
    """[sample][patch] → experts, as the papers describe each router."""
    config, router, weight = layer.config, layer.router, layer.router.weight
    if config.router.startswith("promoe"):
        scores = torch.cosine_similarity(tokens[:, :, None], weight, dim=-1).numpy()
    else:
        scores = (tokens @ weight.T).softmax(-1).numpy()
    samples, patches, experts = scores.shape
    if config.router in ("token_choice", "promoe_tc"):
        taken = scores >= np.sort(scores, axis=2)[:, :, [-config.experts_per_token]]
    elif config.router == "diffmoe":
        counts = (router.predictor(tokens).sigmoid() > router.threshold).sum((0, 1)).tolist()
        beaten_by = (scores.reshape(-1, 1, 1, experts) > scores).sum(0)
        taken = beaten_by < counts
    else:
        taken = scores >= np.sort(scores, axis=1)[:, [-(patches // experts)]]
    return [
        [
            ["U"]
            if config.router.startswith("promoe") and labels[sample] == NULL
            else [
                str(expert) for expert in np.argsort(-scores[sample, patch]) if taken[sample, patch, expert]
            ]
            for patch in range(patches)
        ]
        for sample in range(samples)
    ]


def watched_report(out, run):
    """The page, and each group of samples that the model saw for it."""
    groups, inputs = [], []

    def watch(module, arguments):
        if isinstance(module, DiT):
            inputs[:] = [f"{t / 1000:.1f}" for t in arguments[1].tolist()], arguments[2].tolist()
        elif isinstance(module, MoELayer):
            groups.append(list(map(Visit, *inputs, choose_by_hand(module, arguments[0], inputs[1]))))

    with register_module_forward_pre_hook(watch):
        return report(out, run), groups


def assert_row(row, visits):
    patches = [takers for visit in visits for takers in visit.takers]
    counts = {"none": patches.count([]), "2+": sum(len(takers) > 1 for takers in patches)}
    for column, cell in row.items():
        if column == "samples":
            assert int(cell) * 5 == len(visits)
            continue
        percent = 100 * counts.get(column, sum(column in takers for takers in patches)) / len(patches)
        assert 0 < percent < 0.5 if cell == "<1" else abs(int(cell) - percent) < 0.5001, (column, percent)


@pytest.mark.parametrize(
    ("family", "further_columns"),
    [
        ("token_choice", ["2+"]),
        ("expert_choice", ["none", "2+"]),
        ("diffmoe", ["none", "2+"]),
        ("promoe_tc", ["U"]),
        ("promoe_ec", ["U", "none", "2+"]),
    ],
)
def test_tables_and_maps_match_an_independent_count(tmp_path, family, further_columns):
    run = save_run(tmp_path / "run", family, "model.moe.num_experts=4")
    page, groups = watched_report(tmp_path / "report.html", run)
    visits = [visit for group in groups for visit in group]

    assert "in routing groups of 8, on 16 samples of the run's data (digits)" in page.text
    assert [(len(group), len({visit.level for visit in group})) for group in groups] == [(GROUP, 5)] * 10
    assert sum(visit.label == NULL for visit in visits) == len(visits) / 4  # As class_dropout_prob says.

    assert list(page.table("block")["1"]) == ["0", "1", "2", "3", *further_columns]
    assert_row(page.table("block")["1"], visits)
    assert list(page.table("noise")) == ["0.1", "0.3", "0.5", "0.7", "0.9"]
    for level, row in page.table("noise").items():
        assert_row(row, [visit for visit in visits if visit.level == level])
    by_class = {NULL if name == "no class" else int(name): row for name, row in page.table("class").items()}
    assert set(by_class) == {visit.label for visit in visits}
    for label, row in by_class.items():
        assert_row(row, [visit for visit in visits if visit.label == label])

    for label, row in ((min(by_class), 0), (NULL, -1)):  # The first sample of each of these is drawn.
        start, place = next(
            (start, place)
            for start in (0, 5)
            for place, visit in enumerate(groups[start])
            if visit.label == label
        )
        for group in groups[start : start + 5]:
            assert_map(page.decoded(f"noise {group[place].level}")[row], group[place].takers)


def assert_map(image, patches):
    """The lower rim of each patch has a band in each of its experts' colours."""
    size = image.width // 4
    for patch, takers in enumerate(patches):
        left, bottom = patch % 4 * size, (patch // 4 + 1) * size - 1
        if not takers:
            assert len(set(image.getpixel((left, bottom)))) == 1  # Grey.
        for band, expert in enumerate(takers):
            wanted = ImageColor.getrgb("white" if expert == "U" else COLOURS[int(expert)])
            assert image.getpixel((left + int((band + 0.5) * size / len(takers)), bottom)) == wanted
