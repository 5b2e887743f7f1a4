"""A plan in words and a table."""

from collections.abc import Iterator, Sequence

from moediff.config.layout import Layout
from moediff.config.loading import resolve
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.models.cost import active_parameters, training_flops_per_sample
from moediff.models.dit import DiT, meta_model
from moediff.models.network import Network
from moediff.recipes.pretrain.config import PretrainConfig
from moediff.recipes.pretrain.settings import read_settings
from moediff.tools.plan.estimate import estimate, gpu_precision
from moediff.tools.plan.layouts import alternatives, changed, layout_of, nearest_workable

GIB = 2**30
USABLE_SHARE = 0.9  # The rest is for CUDA, NCCL, fragmentation and short-lived tensors.
MAX_RANKS = 2**20
MAX_DEPTH = 1000
COLUMNS = (
    "",
    "ZeRO",
    "EP",
    "State",
    "Gradients",
    "Activations",
    "Total",
    "Recomputing",
    "All-to-all",
    "Fits",
)


def plan_report(name: str, overrides: Sequence[str], nodes: int, gpus: int, gpu_gib: float) -> list[str]:
    """For `nodes` nodes with `gpus` GPUs each. A layout that training would refuse is an answer too."""
    ranks = nodes * gpus
    if ranks > MAX_RANKS:
        raise UserError(f"--nodes × --gpus is {ranks:,}, and a plan takes at most {MAX_RANKS:,} GPUs.")
    asked = validate(PretrainConfig, resolve(PretrainConfig, read_settings(name).without_data(), overrides))
    if asked.model.depth > MAX_DEPTH:
        raise UserError(f"model.depth is {asked.model.depth:,}, and a plan takes at most {MAX_DEPTH:,}.")
    config, problems, changes = nearest_workable(asked, nodes, gpus)
    model, layout = meta_model(config.model), layout_of(config, ranks)

    flops = training_flops_per_sample(config.model)
    lines = [
        f"Model: {Network.of(model).describe()}",
        f"Parameters: {model.num_parameters():,} in all, {active_parameters(model):,} active for a token",
        f"Cluster: {nodes} node(s) × {gpus} GPU(s) of {gpu_gib:g} GiB, {gpu_precision(config)}",
        "",
    ]
    if problems:
        lines += ["This config is not a valid layout for this cluster.", *problems]
        lines += [f"The rest of this plan is for {' '.join(changes)}", ""]
    return [
        *lines,
        f"Batch: {layout.describe()}",
        f"FLOPs, forward and backward, without recomputing: {flops:.3g} a sample, "
        f"{flops * layout.global_batch:.3g} a step",
        "",
        "Estimates in GiB for one GPU, for every valid ZeRO stage and EP size (* is the config's):",
        *_table(config, model, layout, gpus, USABLE_SHARE * gpu_gib * GIB),
    ]


def _table(config: PretrainConfig, model: DiT, layout: Layout, gpus: int, usable: float) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [COLUMNS]
    any_fits = False
    for option in alternatives(config, layout.ranks):
        plain, recomputing = (
            estimate(changed(option, "train", activation_checkpointing=recompute), model, layout)
            for recompute in (False, True)
        )
        traffic = (recomputing if config.train.activation_checkpointing else plain).all_to_all
        sizes = (plain.state, plain.gradients, plain.activations, plain.total, recomputing.total, traffic)
        any_fits |= min(plain.total, recomputing.total) <= usable
        verdict = (
            "yes" if plain.total <= usable else "if recomputing" if recomputing.total <= usable else "no"
        )
        if gpus % option.parallel.expert_parallel or gpus % layout.sequence:
            verdict += "; all-to-all crosses nodes"
        if plain.offloaded:
            verdict += f"; {plain.offloaded / GIB:,.2f} more on the host"
        rows.append(
            (
                "*" if option.parallel == config.parallel else "",
                str(option.parallel.zero_stage),
                str(option.parallel.expert_parallel),
                *(f"{size / GIB:,.2f}" for size in sizes),
                verdict,
            )
        )

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, verdict in rows:
        yield "  ".join([*map(str.rjust, cells, widths), verdict])
    yield ""
    yield "State is weights, optimizer and EMA. Gradients include ZeRO's buckets and gathered weights."
    yield "Recomputing is the total with train.activation_checkpointing=true. All-to-all is sent in a step."
    yield f"A layout fits if it needs at most {USABLE_SHARE:.0%} of the GPU: {usable / GIB:,.1f} GiB."
    if not any_fits:
        yield "None fits. Use more GPUs, a smaller train.micro_batch_size (and routing group), or at ZeRO-3"
        yield "parallel.deepspeed_config=zero3_offload."
