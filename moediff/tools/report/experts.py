"""The tables and maps of a run's experts, from its newest checkpoint."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from moediff.config.schema import UPSTREAM_ROUTING_GROUP, TrainConfig
from moediff.config.section import validate
from moediff.diffusion.sampling import make_objective
from moediff.distributed.device import default_device, free_memory
from moediff.errors import UserError
from moediff.inference.loading import OpenOptions, open_model
from moediff.moe.routers.building import router_class
from moediff.seeding import random_stream
from moediff.tools.report.embedded_images import embedded
from moediff.tools.report.maps import draw_map, enlarged, swatch
from moediff.tools.report.routing import LEVELS, NONE, SEVERAL, UNCONDITIONAL, BlockRouting, measure_routing
from moediff.tools.report.runs import Run
from moediff.tools.report.samples import MAX_CLASSES, find_samples, spread

MAPPED_BLOCKS, MAPPED_CLASSES = 3, 3
CAPTION_LETTERS = 60
WEIGHTS = {"ema": "EMA", "live": "live"}
FURTHER_COLUMNS = {"U": UNCONDITIONAL, "none": NONE, "2+": SEVERAL}


class Row(NamedTuple):
    title: str
    samples: int
    shares: np.ndarray  # The share of the patches in each column of `BlockRouting.patches`.


class MapRow(NamedTuple):
    title: str
    images: list[str]  # The sample, and its map at each noise level.


@dataclass(frozen=True)
class Experts:
    method: str
    condition: str  # What the page calls it: class or caption.
    count: int
    tokens: int
    is_even_by_design: bool
    even_share: float
    further_columns: dict[str, int]  # Those of FURTHER_COLUMNS that are not all zero.
    by_block: list[Row]
    by_noise: dict[int, list[Row]]
    by_class: dict[int, list[Row]]
    classes_left_out: int
    maps: dict[int, list[MapRow]]
    legend: dict[str, list[str]]


def study_experts(run: Run, samples: int, options: OpenOptions) -> Experts:
    """If there is nothing to measure, this raises a `UserError` with the reason."""
    if run.own_model:
        raise UserError("The model is your own, and routing maps are drawn only for moediff's networks.")
    if run.network is None:
        raise UserError("The run has no checkpoint that can be read.")
    if (moe := run.network.moe) is None:
        raise UserError("The model has no experts.")
    if run.config.get("adapters"):
        raise UserError("Conditional adapters need a condition for each sample. Report on the run's base.")
    if not samples:
        raise UserError("--samples is 0.")
    config = run.state.config if run.state else run.config
    # The options are given once for all runs, but not every run has a VAE or a base.
    apt = OpenOptions(
        vae=options.vae if config.get("vae") else None,
        text_encoder=options.text_encoder if config.get("text_encoder") else None,
        base=options.base if config.get("lora") else None,
        trust_code=options.trust_code,
    )
    stored = open_model(run.hub_name or run.folder, options=apt)
    device, size = default_device(), 4 * sum(map(math.prod, stored.shapes.values()))
    if size > (free := min(free_memory(device, 1), free_memory(torch.device("cpu"), 1))):
        raise UserError(
            f"Routing maps need the whole model in fp32, {size / 2**30:,.0f} GiB, and {free / 2**30:,.0f} "
            "GiB are free."
        )
    model = stored.load().to(device)
    group = validate(TrainConfig, config["train"]).routing_group if run.state else UPSTREAM_ROUTING_GROUP
    found = find_samples(stored, run.state, model, math.ceil(samples / group) * group, group)

    null, reads_text = len(found.class_names), stored.network.condition == "text"
    labels = _dropped(
        found.labels,
        null,
        given if (given := config.get("prompt_dropout")) is not None else stored.network.condition_dropout,
    )
    found.drop_conditions(labels == null)
    classes = _best_sampled(labels, null)
    no_class = [null] if null in labels else []
    mapped = spread(classes, MAPPED_CLASSES) + no_class
    shown = [int(np.argmax(labels == label)) for label in mapped]
    objective = make_objective(stored.usage.objective)
    tokens = found.values.shape[2:].numel() // stored.network.patch_size**2
    blocks = measure_routing(model, objective, found, tokens, group, shown)

    kind = "caption" if reads_text else "class"
    names = {label: (_quoted if reads_text else str)(found.class_names[label]) for label in classes}
    titles = {label: name if reads_text else f"class {name}" for label, name in names.items()}
    for each in names, titles:
        each |= dict.fromkeys(no_class, f"no {kind}")

    def row(title: str, patches: np.ndarray) -> Row:
        return Row(title, len(patches), patches.mean((0, 1)) / tokens)

    columns = {
        title: column
        for title, column in FURTHER_COLUMNS.items()
        if any(each.patches[..., column].any() for each in blocks.values())
    }
    return Experts(
        method=f"Measured with the {WEIGHTS[stored.weights]} weights of step {stored.step:,}, "
        f"in routing groups of {group}, on {found.origin}",
        condition=kind,
        count=moe.num_experts,
        tokens=tokens,
        is_even_by_design=router_class(moe).has_even_load,
        even_share=moe.experts_per_token / moe.num_experts,
        further_columns=columns,
        by_block=[row(str(block), each.patches) for block, each in blocks.items()],
        by_noise={
            block: [row(str(level), each.patches[:, [index]]) for index, level in enumerate(LEVELS)]
            for block, each in blocks.items()
        },
        by_class={
            block: [row(name, each.patches[labels == label]) for label, name in names.items()]
            for block, each in blocks.items()
        },
        classes_left_out=null - len(classes),
        maps=_maps(blocks, found.images(shown), [titles[label] for label in mapped]),
        legend=_legend(moe.num_experts, columns),
    )


def _dropped(labels: np.ndarray, null: int, probability: float) -> np.ndarray:
    """Give the null label to the same share of the samples as training does."""
    order = random_stream(0, "report", "dropout").permutation(len(labels))
    return np.where(order < round(probability * len(labels)), null, labels)


def _best_sampled(labels: np.ndarray, null: int) -> list[int]:
    """The classes with the most samples, in order."""
    present, counts = np.unique(labels[labels != null], return_counts=True)
    best = present[np.argsort(-counts, kind="stable")[:MAX_CLASSES]]
    return sorted(best.tolist())


def _quoted(caption: str) -> str:
    return f"“{textwrap.shorten(caption, CAPTION_LETTERS, placeholder='…')}”"


def _maps(
    blocks: Mapping[int, BlockRouting], images: np.ndarray, titles: Sequence[str]
) -> dict[int, list[MapRow]]:
    return {
        block: [
            MapRow(title, [*map(embedded, [enlarged(image), *(draw_map(image, each) for each in gates)])])
            for title, image, gates in zip(titles, images, blocks[block].gates, strict=True)
        ]
        for block in spread(list(blocks), MAPPED_BLOCKS)
    }


def _legend(experts: int, columns: Mapping[str, int]) -> dict[str, list[str]]:
    further = {
        "U": ("the unconditional expert", (experts,)),
        "none": ("no routed expert (not coloured)", ()),
        "2+": ("several (a band each, the strongest first)", (0, 1)),
    }
    return {"routed experts": [swatch((expert,), experts) for expert in range(experts)]} | {
        further[title][0]: [swatch(further[title][1], experts)] for title in columns
    }
