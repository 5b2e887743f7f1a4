"""Upcycle the digits PixArt, compare it with the dense model trained as long, and distil it to 4 steps."""

import base64
import io
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from demos.digits import RUNS, distance_to_real, draw, share_followed
from demos.upcycle_digits import held_out_loss, loss_at_start
from moediff.distributed.cluster import Cluster
from moediff.engine.cluster import join_cluster
from moediff.engine.job import job_of
from moediff.engine.loop import train
from moediff.engine.plan import plan_run
from moediff.inference.loading import OpenOptions, load_model
from moediff.moe.counting import active_parameters
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from moediff.tools.report.experts import study_experts
from moediff.tools.report.routing import LEVELS
from moediff.tools.report.runs import open_runs

FOLDER = RUNS / "upcycle_pixart"
SETTINGS = ["validation.samples=128", "log.preview_every=0"]
CHILD = f"init_from={FOLDER / 'parent'}"
STUDENT = [f"base.path={FOLDER / 'upcycled'}", "train.steps=200"]
SAMPLES, STUDENT_STEPS, LEAST_FOLLOWED = 500, 4, 0.9


def trained(cluster: Cluster, name: str, config: str, *overrides: str) -> DenoisingRecipe:
    """Train or resume a run in this process, since starting a new one would take a third as long."""
    settings = [f"output_dir={FOLDER / name}", *SETTINGS, *overrides]
    recipe = make_recipe(load_recipe_config(config, settings, print))
    train(job_of(recipe), plan_run(recipe.config, recipe.network.moe, ranks=1), cluster)
    return recipe


def followed(name: str, **settings: int) -> float:
    images, labels = draw(FOLDER / name, SAMPLES, **settings)
    share = share_followed(images, labels)
    print(f"{name}: the SVM reads {share:.1%} of the prompts; distance {distance_to_real(images):.1f}")
    return share


def save_maps(run: Path, path: Path) -> None:
    """The routing maps of `moediff report`, as one image."""
    ((block, rows),) = study_experts(open_runs([run])[0], 256, OpenOptions()).maps.items()
    figure = Figure(figsize=(1.4 * (len(LEVELS) + 1), 1.55 * len(rows)), layout="constrained")
    for row, all_axes in zip(rows, figure.subplots(len(rows), len(LEVELS) + 1), strict=True):
        titles = [row.title, *(f"block {block}, noise {level}" for level in LEVELS)]
        for title, url, axes in zip(titles, row.images, all_axes, strict=True):
            axes.imshow(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB"))
            axes.set_title(title, fontsize=8)
            axes.set_axis_off()
    figure.savefig(path, dpi=100)


def main() -> int:
    with join_cluster(900) as cluster:
        trained(cluster, "parent", "pixart_digits", "train.steps=800")
        children = {
            "dense": trained(cluster, "dense", "pixart_moe_digits", CHILD, "model.moe=null"),
            "upcycled": trained(cluster, "upcycled", "pixart_moe_digits", CHILD),
        }
        trained(cluster, "student", "pixart_lcm_digits", *STUDENT)

    print("| Model | Parameters | Active | Held-out loss at the start | After training |")
    print("| --- | --- | --- | --- | --- |")
    for name, recipe in children.items():
        model = load_model(FOLDER / name)
        start, end = loss_at_start(recipe), held_out_loss(recipe, model)
        sizes = f"{model.num_parameters():,} | {active_parameters(model):,}"
        print(f"| {name} | {sizes} | {start:.4f} | {end:.4f} |")
    followed("dense")
    shares = followed("upcycled"), followed("student", steps=STUDENT_STEPS)
    save_maps(FOLDER / "upcycled", FOLDER / "routing.png")
    print(f"Routing maps: {FOLDER / 'routing.png'}")
    if missed := min(shares) < LEAST_FOLLOWED:
        print(f"Missed: the upcycled model and its student must follow {LEAST_FOLLOWED:.0%} of the prompts.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
