"""How close to a dense DiT does each MoE family start when upcycled from it, and does it go on learning?"""

import json
import sys
from typing import Any

import torch

from demos.digits import RUNS
from moediff.config.loading import load_config
from moediff.data.stream import collate
from moediff.distributed.cluster import Cluster
from moediff.engine.cluster import join_cluster
from moediff.engine.job import job_of
from moediff.engine.loop import train
from moediff.engine.models import Models
from moediff.engine.plan import plan_run
from moediff.inference.loading import load_model
from moediff.moe.config import ROUTERS
from moediff.moe.context import RoutingContext
from moediff.moe.counting import active_parameters
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.recipes.denoise.recipe import DenoisingRecipe

FOLDER = RUNS / "upcycle_digits"
SETTINGS = ["model.preset=dit_s", "train.global_batch_size=32", "validation.samples=128"]
SETTINGS += ["parallel.zero_stage=0", "log.preview_every=0"]
PARENT = ["train.steps=500"]
CHILD = [f"init_from={FOLDER / 'parent'}", "seed=1", "train.steps=100", "optimizer.lr=1e-3"]
CHILD += ["optimizer.warmup_steps=20"]
INEXACT = {router: [f"model.moe.router={router}"] for router in ROUTERS}
EXACT = {f"{router}_exact": [*keys, "model.moe.exact_upcycling=true"] for router, keys in INEXACT.items()}
MODELS: dict[str, list[str]] = {"dense": [], **INEXACT, **EXACT}
# The largest starting loss, relative to the parent's.
TARGETS = {"token_choice": 1.1, "promoe_tc": 1.1, **dict.fromkeys(EXACT, 1.00001)}


def recipe_for(name: str, *overrides: str) -> DenoisingRecipe:
    settings = [f"output_dir={FOLDER / name}", *SETTINGS, *overrides]
    return DenoisingRecipe.from_config(load_config(PretrainConfig, "digits", settings))


@torch.no_grad()
def held_out_loss(recipe: DenoisingRecipe, model: Any) -> float:
    """The metric `held_out/loss`. It is computed here, because a run does not log it before step 1."""
    batch = collate([recipe.held_out_example(number) for number in range(recipe.config.validation.samples)])
    routing = RoutingContext(recipe.config.train.routing_group)
    return job_of(recipe).held_out_losses(Models(model.eval(), model), batch, routing)["loss"].mean().item()


def loss_at_start(recipe: DenoisingRecipe) -> float:
    model, read = recipe.build_model(), recipe.initial_weights()
    state = {name: read(name, 0, each.numel()).view(each.shape) for name, each in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    return held_out_loss(recipe, model)


def loss_after_training(recipe: DenoisingRecipe, cluster: Cluster) -> float:
    """Train in this process, since starting a new one would take nearly as long as the run."""
    train(job_of(recipe), plan_run(recipe.config, recipe.config.model.moe, ranks=1), cluster)
    return held_out_loss(recipe, load_model(recipe.config.output_dir))


def busiest_share(name: str) -> str:
    """The largest share of the routed tokens that one expert of any layer got in the last step."""
    last = json.loads((FOLDER / name / "metrics.jsonl").read_text().splitlines()[-1])
    shares = [max(load) for key, load in last.items() if key.startswith("expert_load/")]
    return f"{max(shares):.0%}" if shares else ""


def main() -> int:
    missed, ends = False, dict[str, float]()
    with join_cluster(900) as cluster:
        parent = loss_after_training(recipe_for("parent", *PARENT), cluster)
        print("| Model | Active | At the start | Against the parent | After training | Busiest expert |")
        print("| --- | --- | --- | --- | --- | --- |")
        for name, keys in MODELS.items():
            recipe = recipe_for(name, *CHILD, *keys)
            start, end = loss_at_start(recipe), loss_after_training(recipe, cluster)
            losses = f"{start:.4f} | {start / parent - 1:+z.1%} | {end:.4f}"
            print(
                f"| {name} | {active_parameters(recipe.build_model()):,} | {losses} | {busiest_share(name)} |"
            )
            missed |= start > parent * TARGETS.get(name, torch.inf)
            # An exact start must end below the same router's inexact one, and any other below its own start.
            missed |= end >= (ends[name.removesuffix("_exact")] if name in EXACT else start)
            ends[name] = end
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
