"""`moediff sample`: on any number of ranks, resumably, for several checkpoints and guidance scales."""

import gc
import logging
import math
import os
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import nn

from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.console import console, progress_bar
from moediff.convert.downloading import model_folder
from moediff.convert.lora.files import is_adapter
from moediff.distributed.cluster import Cluster
from moediff.distributed.shared_folder import locking_together
from moediff.engine.kernel_choice import Job, choose_kernel
from moediff.errors import DamagedCheckpointError, UserError
from moediff.families.base.recipe_model import RecipeModel
from moediff.families.base.stored import StoredModel
from moediff.hub import is_hub_name
from moediff.inference.autoguidance import DEFAULT_SCALE, Candidate, weights_fingerprint
from moediff.inference.class_names import find_label
from moediff.inference.conditional.loading import open_adapted
from moediff.inference.device_model import DeviceModel
from moediff.inference.generation import ImageMaker, image_maker_of, with_overrides
from moediff.inference.loading import is_export, open_model
from moediff.kernels.selection import KernelModule, use_kernel
from moediff.tools.sampling.conditioned import ConditionedMaker, ConditionRequest, conditioned_maker
from moediff.tools.sampling.from_preview import PreviewMaker
from moediff.tools.sampling.guide import open_guide
from moediff.tools.sampling.memory import Turns, settle_sharding
from moediff.tools.sampling.request import Request
from moediff.tools.sampling.sample_folder import OWN_FILES, SampleFolder
from moediff.tools.sampling.sources import find_sources

logger = logging.getLogger(__name__)

MAX_IMAGES = 1_000_000  # Their file names have six digits.
KERNEL_FILE = "sampling-kernel.json"


def sample(request: Request, cluster: Cluster) -> None:
    """All ranks call this together, and follow rank 0's view of the folders."""
    if request.precision == "tf32" and cluster.device.type != "cuda":
        raise UserError("--precision tf32 needs a GPU, and torch sees none. Use fp32 or bf16.")
    sources = None
    with cluster.together():
        if cluster.is_main:
            sources = find_sources(request)
    (sources,), faults = cluster.gather(sources), []
    with locking_together(request.out, cluster, "--out", (KERNEL_FILE, *OWN_FILES)):
        for source, guide in sources:
            try:
                _sample_from(source, guide, request, cluster)
            except DamagedCheckpointError as error:  # A sweep goes on with its other checkpoints.
                is_pruned = cluster.gather(not os.path.lexists(source))[0]
                if is_pruned and "all" in request.checkpoints:
                    logger.warning("%s has been pruned meanwhile, and is left out.", source)
                else:
                    faults.append(str(error))
    if faults:
        raise DamagedCheckpointError("\n".join(faults))


def _sample_from(source: str, guide_source: str | None, request: Request, cluster: Cluster) -> None:
    with cluster.together():
        stored, module, default, placed = _open(source, request, cluster)
        if request.shard and not placed:
            raise UserError(
                f"The model of {source} is a user's own or has conditional adapters, and every rank holds "
                "those whole. Leave out --shard."
            )
        if request.overrides.get("prompts") and stored.network.condition != "text":
            raise UserError(
                f"The model of {source} reads no text. Leave out --prompt and --prompts"
                f"{', or use --class' if stored.network.condition == 'label' else ''}."
            )
        classes = _labels(request, stored, source)
        model: dict[str, Any] = {"step": stored.step, "weights": stored.weights}
        tokens = stored.network.tokens_per_sample
        if (sized := _at_size(default, request, stored, source)) is not default:
            default, model["shape"] = sized, sized.shape
            tokens = math.prod(sized.shape[1:]) // stored.network.patch_size**2
        if cluster.is_main or guide_source:  # Otherwise only rank 0 needs it, to write the settings.
            model["model"] = weights_fingerprint(module, stored.read if placed else None)
        guide = None
        if guide_source:
            guided = Candidate(default, stored.class_names, model["model"])
            guide = open_guide(guide_source, guided, request, cluster)
            default, model["guide"] = replace(default, guide=guide.denoise), guide.record
        guidances: list[Any] = list(dict.fromkeys(request.guidances)) or [DEFAULT_SCALE if guide else None]
        makers = [
            replace(
                default,
                settings=with_overrides(default.settings, request.overrides | {"guidance": scale}),
                precision=request.precision,
                classes=classes,
            )
            for scale in guidances
        ]
        if all(maker.settings.guidance == 1 for maker in makers):
            _refuse_idle_options(request)
        asked = len(classes or request.overrides.get("prompts") or ())
        combinations = default.combinations if isinstance(default, ConditionedMaker) else 1
        num = request.num or makers[0].settings.num or asked * combinations or None
        if num is None:
            raise UserError("Say how many images with --num, as the run has no sample.num.")
        if num > MAX_IMAGES:
            raise UserError(f"--num {num} is too many. Ask for at most {MAX_IMAGES}.")
        if num < combinations:
            raise UserError(
                f"The conditions make {combinations} combinations. Raise --num to {combinations} or more."
            )
        if num < asked:
            logger.warning("%d images cannot show all %d classes or prompts. Raise --num.", num, asked)
        if isinstance(default, ConditionedMaker):
            model |= default.record()
    on_device = [each for each in (placed, guide.placed if guide else None) if each]
    if on_device:
        settle_sharding(on_device, request.shard, cluster)
    turns = Turns(on_device, default.conditioning) if on_device else None
    if ours := list(filter(_has_kernels, [module, guide.module] if guide else [module])):
        dtype = "bf16" if request.precision == "bf16" else "fp32"
        samples = min(num, makers[0].settings.batch_size)
        job = Job(ours[0], request.kernel, dtype, samples, tokens, has_backward=False)
        kernel = choose_kernel(job, cluster, request.out / KERNEL_FILE)
        use_kernel(nn.ModuleList(ours), kernel)
        logger.info("Sampling in %s with the backend %s.", request.precision, kernel)
    elif request.kernel != "auto":
        raise UserError(f"The model of {source} has only torch's own layers. Leave out --kernel.")
    for maker in makers:
        name = f"step-{stored.step:08d}-guidance-{maker.settings.guidance:.12g}"
        folder = SampleFolder(
            request.out / name if request.is_sweep else request.out, maker.labels(request.seed, range(num))
        )
        settings = {
            "shape": None,  # The model's own, as in the folders of earlier releases.
            **model,
            "seed": request.seed,
            "precision": request.precision,
            "classes": classes,
            **maker.settings.model_dump(mode="json", exclude={"num", "weights"}),
        }
        # Another job may have a sweep's inner folder as its --out.
        with (
            locking_together(folder.path, cluster, "--out", OWN_FILES) if request.is_sweep else nullcontext()
        ):
            _fill(folder, settings, maker, request.seed, cluster, turns)


def _has_kernels(module: nn.Module) -> bool:
    return any(isinstance(each, KernelModule) for each in module.modules())


def _refuse_idle_options(request: Request) -> None:
    given = {
        "--guidance-interval": request.overrides.get("guidance_interval"),
        "--guide": request.guide,
        "--autoguidance": request.autoguidance,
    }
    if option := next(filter(given.get, given), None):
        raise UserError(
            f"The guidance scale is 1, so {option} would have no effect. Give another --guidance."
        )


def _at_size(maker: Any, request: Request, stored: StoredModel, source: str) -> Any:
    network = stored.network
    if request.size == (None, None):
        return maker
    if isinstance(maker, ConditionedMaker | PreviewMaker):
        reason = "its recipe's preview()" if isinstance(maker, PreviewMaker) else "its conditional adapters"
        raise UserError(f"The size of {source}'s images is set by {reason}. Leave out --height and --width.")
    if stored.lacks_vae:
        raise UserError(f"--height and --width count pixels, and {source} names no VAE. Give one with --vae.")
    return maker.at_size(*request.size, network.patch_size if network.takes_any_size else None)


def _labels(request: Request, stored: StoredModel, source: str) -> list[int]:
    if not request.classes:
        return []
    network = stored.network
    if not (network.is_denoiser and network.num_classes):
        cure = "Use --prompt" if network.condition == "text" else "Leave out --class"
        raise UserError(f"The model of {source} has no classes. {cure}.")
    if request.overrides.get("labels") == "random":
        logger.warning("The images cycle through the classes of --class, so --labels random has no effect.")
    return [find_label(text, stored.class_names or [], network.num_classes) for text in request.classes]


def _open(
    source: str, request: Request, cluster: Cluster
) -> tuple[StoredModel, nn.Module, Any, DeviceModel | None]:
    """A built-in family's model has no weights yet. Its `DeviceModel` loads them when they are needed."""
    gc.collect()  # A sweep's previous model may be part of a reference cycle.
    folder, device = model_folder(source), cluster.device
    is_run = not (is_export(folder) or is_adapter(folder))
    if is_run and is_hub_name(source):
        folder = find_checkpoint(folder)
    if is_run and Checkpoint(folder).run.config.get("adapters"):
        run = open_adapted(folder, device, request.weights, request.options, request.conditions.changes)
        return run.stored, run.model, conditioned_maker(run, request.conditions), None
    if request.conditions != ConditionRequest():
        raise UserError(f"{source} has no conditional adapters. Leave out --condition and its options.")
    stored = open_model(source, request.weights, request.options)
    placed = DeviceModel(stored, request.precision, cluster) if stored.network.is_built_in else None
    module = placed.module if placed else stored.load().to(device)
    if isinstance(network := stored.network, RecipeModel) and not network.is_denoiser:
        network.recipe.step = stored.step
        return stored, module, PreviewMaker(network.recipe, module, device, stored.usage.sample), None
    return stored, module, image_maker_of(stored, module, device), placed


def _fill(
    folder: SampleFolder,
    settings: dict[str, Any],
    maker: ImageMaker,
    seed: int,
    cluster: Cluster,
    turns: Turns | None,
) -> None:
    """Generate the missing images.

    On any number of ranks, batches start at multiples of the batch size, because DiffMoE routes the tokens of
    a batch together.
    """
    size, num, starts = maker.settings.batch_size, len(folder.labels), None
    with cluster.together():
        if cluster.is_main:
            folder.claim(settings)
            starts = sorted({number // size * size for number in folder.missing()})
    (starts,) = cluster.gather(starts)
    done = num - sum(min(size, num - start) for start in starts)
    if done:
        logger.info("%s has %d of %d images already.", folder.path, done, num)

    every = [range(start, min(start + size, num)) for start in starts]
    own = every[cluster.rank :: cluster.ranks]
    is_sharded = turns is not None and turns.is_sharded

    def prompts_of(numbers: range) -> list[Any]:
        return [maker.prompts[folder.labels[number]] for number in numbers]

    with progress_bar("image", is_shown=cluster.is_main) as bar:
        task = bar.add_task("", total=num, completed=done)
        for index, first in enumerate(range(0, len(every), cluster.ranks)):
            batches, has_batch = every[first : first + cluster.ranks], index < len(own)
            # The others need this rank's shards, so without a batch it repeats an image and discards it.
            numbers = own[index] if has_batch else (own or every)[-1][:1]
            with cluster.together():
                if turns and (has_batch or is_sharded):
                    turns.prepare(prompts_of(numbers), map(prompts_of, islice(own, index + 1, None)))
            images = maker.numbered_images(seed, numbers) if is_sharded else None  # It runs collectives.
            with cluster.together():
                if has_batch:
                    folder.write(numbers, maker.numbered_images(seed, numbers) if images is None else images)
            bar.advance(task, sum(map(len, batches)))
    with cluster.together():
        if cluster.is_main:
            layout = maker.grid if isinstance(maker, ConditionedMaker) else None
            samples, grid = folder.pack(len(maker.classes or maker.prompts), layout)
            console.print(f"Samples: {samples}\nGrid: {grid}")
