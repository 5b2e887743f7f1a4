"""A LoRA that brings its own classes."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from moediff import MoEDiffPipeline, load_model
from moediff.cli.main import main
from moediff.errors import UserError
from moediff.families.base.label_tables import label_tables, stored_labels
from moediff.inference.pipeline import pipeline_of
from tests.families.toy_family import Toy
from tests.support.adapters import assert_same, export
from tests.support.images import CLASSES, save_images
from tests.support.lora import lora_recipe, noise, random_dit
from tests.support.plain import assert_same_updates, filled, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.report import save_recipe
from tests.support.runs import run_recipe

TABLE, NEW = "label_embedding.weight", "lora.new_classes=true"
INPUTS = torch.randn(4, 1, 8, 8), torch.tensor([10.0, 300, 600, 900]), torch.arange(4)


def base_of(names, *overrides):
    classes = "data.kind=synthetic", f"model.num_classes={len(names)}"
    return replace(random_dit("promoe_tc", *classes, *overrides), class_names=names)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("classes")
    save_images(home / "images", 12)
    bases = {
        "two": base_of(["fox", "ant, emmet"]),
        "three": base_of(["bee", "fox", "ant"]),
        "five": base_of(["owl", "fox", "ëmu", "elk", "ant"]),
        "no-null": base_of(["fox", "ant"], "model.class_dropout_prob=0", "sample.guidance=1"),
        "per-block": base_of(["fox", "ant"], "model.diffusers.block_embeddings=true"),
    }
    for name, base in bases.items():
        pipeline_of(base).save_pretrained(home / name)
    return home


def recipe_for(home, base, *overrides, run="unused"):
    return lora_recipe(
        home / run, home / base, "data.kind=folder", f"data.path={home / 'images'}", *overrides
    )


def initial_model(recipe):
    return filled(recipe.build_model(), recipe.initial_weights()).eval()


@pytest.mark.parametrize(
    ("base", "keys", "rows"),
    [
        ("two", [], [1, 2, 2, 2]),
        ("three", [NEW], [2, 0, 3, 3]),
        ("five", [NEW], [4, 5, 2, 5]),
        ("per-block", [], [1, 2, 2, 2]),
    ],
)
def test_rows_start_from_the_bases_of_the_same_name_or_from_the_null_label(home, base, keys, rows):
    recipe, before = recipe_for(home, base, *keys, "prompt_dropout=1"), load_model(home / base)
    tables = {name: each for name, each in initial_model(recipe).named_parameters() if name.endswith(TABLE)}
    assert len(tables) == 1 + (base == "per-block")
    for name, table in tables.items():
        assert table.requires_grad
        assert torch.equal(table, before.get_parameter(name)[rows])
    assert recipe.class_names == CLASSES
    assert recipe.examples.example(0, np.random.default_rng(0))["label"] == 3


def test_without_a_null_label_a_new_class_starts_from_the_mean(home):
    table = initial_model(recipe_for(home, "no-null", "prompt_dropout=0")).get_parameter(TABLE)
    before = load_model(home / "no-null").get_parameter(TABLE)
    torch.testing.assert_close(table, torch.stack([before[1], before.mean(0), before.mean(0)]))


def test_classes_without_names_go_by_number_and_an_ambiguous_name_is_new():
    named = base_of(["crane, bird", "crane, machine", "bird"])
    assert stored_labels(named, ["crane", "bird", "machine"], 3) == [None, 2, 1]
    assert stored_labels(named, None, 4) == [0, 1, 2, None]
    assert stored_labels(replace(named, class_names=None), ["2", "a"], 2) == [2, None]


@pytest.mark.parametrize("base", ["three", "five"])
def test_data_that_fit_the_base_keep_its_table_unless_asked(home, base):
    recipe = recipe_for(home, base)
    table = initial_model(recipe).get_parameter(TABLE)
    assert not table.requires_grad
    assert torch.equal(table, load_model(home / base).get_parameter(TABLE))
    assert recipe.config.lora.new_classes is None


def test_a_users_family_needs_an_embedding():
    class OneHot(Toy):
        def model(self):
            return torch.nn.Linear(self.settings.num_classes, 4)

    assert label_tables(Toy("toy", {"num_classes": 3})) == ["labels.weight"]
    with pytest.raises(UserError, match=r"rows of an nn\.Embedding"):
        label_tables(OneHot("toy", {"num_classes": 3}))


def test_the_run_is_sampled_by_name_and_exported_with_its_table(home, tmp_path, capsys):
    recipe = recipe_for(home, "two")
    initial = recipe.initial_weights()

    def read(name, start, stop):
        return initial(name, start, stop) + (name == TABLE) * noise("trained", start, stop)

    run, wanted = save_recipe(tmp_path / "run", recipe, read), filled(recipe.build_model(), read).eval()
    pipeline = MoEDiffPipeline.from_pretrained(export(run, tmp_path / "export"))
    assert_same(pipeline.transformer(*INPUTS).sample, wanted(*INPUTS).sample)
    assert main(["sample", str(run), "--out", str(tmp_path / "samples"), "--class", "ëmu"]) == 0
    samples = np.load(tmp_path / "samples/samples.npz")
    assert samples["arr_1"].tolist() == [2]
    drawn = pipeline("ëmu", seed=0, output_type="np").images
    np.testing.assert_allclose(255 * drawn, samples["arr_0"], atol=1.001)

    assert main(["export", str(run), "--out", str(tmp_path / "peft"), "--format", "peft"]) == 2
    assert "has its own classes" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(UserError, match=r"Give it as base\.path alone"):
        recipe_for(home, "two", f"init_from={run}")
    assert recipe_for(home, run).network.num_classes == 3


def test_a_distillation_cannot_bring_classes(home):
    with pytest.raises(UserError, match="a teacher cannot teach classes that it lacks"):
        recipe_for(home, "two", "recipe=lcm_lora", NEW)


def on_two_ranks(cluster, home):
    split = "parallel.expert_parallel=2", "checkpoint.every=2"
    run_recipe(recipe_for(home, "two", *split, "snapshot.every=3", "log.preview_every=3", run="run"), cluster)
    with cluster.together():
        if cluster.is_main:
            shutil.copytree(home / "run", home / "resumed")
            shutil.rmtree(home / "resumed/checkpoints/step-00000003")
    run_recipe(recipe_for(home, "two", "parallel.zero_stage=1", run="resumed"), cluster)


@pytest.mark.thorough
def test_two_ranks_train_it_as_one_process_does_and_it_resumes_on_another_layout(home):
    run_on_ranks(on_two_ranks, 2, home, timeout=300)
    baseline = train_plainly(recipe_for(home, "two"), group=2)
    assert TABLE in baseline[0]
    assert "Resuming from" in (home / "resumed/train.log").read_text()
    for run in ("run", "resumed"):
        assert_same_updates(home / run, baseline)
    (snapshot,) = (home / "run").glob("snapshots/*/*_ema")
    torch.testing.assert_close(load_model(snapshot).state_dict(), load_model(home / "run").state_dict())
