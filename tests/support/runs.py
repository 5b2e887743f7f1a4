"""Tiny runs, and what they leave behind."""

import json
from pathlib import Path

import numpy as np
import torch

from moediff.checkpoint.folders import find_checkpoint, list_checkpoints, step_of
from moediff.checkpoint.reader import Checkpoint
from moediff.config.loading import load_config
from moediff.engine.job import job_of
from moediff.engine.loop import train
from moediff.engine.plan import plan_run
from moediff.engine.saving.saver import Saver
from moediff.engine.saving.state import initialize, load_unsaved
from moediff.engine.trainer import Trainer
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.seeding import random_stream
from tests.support.ranks import start_training

TINY = Path(__file__).with_name("tiny.yaml")

ADAM = ["optimizer.name=adamw", "optimizer.lr=1e-2", "optimizer.eps=1e-4", "train.routing_group_size=4"]

FAMILIES = {
    "dense": "null",
    "token_choice": "{router: token_choice, num_experts: 4, experts_per_token: 2, balance_weight: 0.5}",
    "expert_choice": "{router: expert_choice, num_experts: 4, shared_expert: true}",
    "diffmoe": "{router: diffmoe, num_experts: 8, capacity_schedule: {start_step: 0, end_step: 2}}",
    "promoe_tc": "{router: promoe_tc, num_experts: 4, contrastive_weight: 0.1, balance_weight: 0.5}",
    "promoe_ec": "{router: promoe_ec, num_experts: 4, contrastive_weight: 0.1}",
}


def tiny_config(output_dir, family, *overrides):
    return load_config(
        PretrainConfig, str(TINY), [f"output_dir={output_dir}", f"model.moe={FAMILIES[family]}", *overrides]
    )


def job(run, *overrides, ranks=2, prepare=None):
    """Start `moediff train` on a tiny DiffMoE, which has every kind of state. Logs go beside `run`."""
    settings = [f"output_dir={run}", f"model.moe={FAMILIES['diffmoe']}", "model.depth=2", *ADAM]
    settings += [f"parallel.expert_parallel={min(ranks, 2)}", *overrides]
    return start_training(ranks, run.parent, ["--config", str(TINY), *settings], prepare)


def finish(run, *overrides, ranks=2, prepare=None, exits=0):
    """Run a `job` to its end, and return its output."""
    with job(run, *overrides, ranks=ranks, prepare=prepare) as started:
        return started.expect(*[exits] * ranks)


def saved_steps(run):
    return [step_of(folder) for folder in list_checkpoints(run)]


def assert_same_run(run, other):
    torch.testing.assert_close(stored_tensors(run), stored_tensors(other), rtol=0, atol=0)
    assert logged_metrics(run) == logged_metrics(other)


class RandomWeightsRecipe(DenoisingRecipe):
    """Starts with no zeroed layer, so that every tensor has a gradient from the first step on."""

    def initial_state(self):
        state = {}
        for name, tensor in self.build_model().state_dict().items():
            values = random_stream(0, name).standard_normal(tensor.shape, dtype=np.float32)
            state[name] = torch.from_numpy(values) * (0 if name.endswith("threshold") else 0.15)
        return state

    def initial_weights(self):
        state = self.initial_state()
        return lambda name, start, stop: state[name].flatten()[start:stop]


def plan_for(recipe, cluster):
    return plan_run(job_of(recipe).config, job_of(recipe).network.moe, cluster.ranks)


def run_recipe(recipe, cluster):
    train(job_of(recipe), plan_for(recipe, cluster), cluster)


def make_trainer(recipe, cluster):
    trainer = Trainer(job_of(recipe), plan_for(recipe, cluster), cluster)
    load_unsaved(trainer)
    initialize(trainer, job_of(recipe).initial_weights())
    trainer.publish()
    return trainer


def tiny_trainer(cluster, family, *overrides):
    return make_trainer(RandomWeightsRecipe.from_config(tiny_config("unused", family, *overrides)), cluster)


def save_now(trainer, run):
    saver = Saver(trainer, run)
    saver.saved_step = None
    saver.save()
    saver.wait()


def status(run):
    return (run / "status").read_text().strip() if (run / "status").exists() else None


def stored_tensors(run):
    checkpoint = Checkpoint(find_checkpoint(run))
    return {key: checkpoint.read_whole(key) for key in checkpoint.tensors}


def comparable(metrics):
    """Without those of the machine and of the settings, and with a key for each item of a list."""
    flat = {}
    for name, value in metrics.items():
        if isinstance(value, list):
            flat |= {f"{name}/{index}": item for index, item in enumerate(value)}
        elif not name.startswith(("speed/", "memory/", "compute/", "eval/settings")):
            flat[name] = value
    return flat


def logged_metrics(run):
    return [comparable(json.loads(line)) for line in (run / "metrics.jsonl").read_text().splitlines()]
