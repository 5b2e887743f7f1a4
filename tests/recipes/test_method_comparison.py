import sys
from pathlib import Path

import pytest
from PIL import Image

from demos.compare_methods.__main__ import QUICK
from demos.compare_methods.results import Results, compute_to_reach
from demos.compare_methods.training import CONFIGS, FAST, METHODS, PUBLISHED, Run, Score, Study
from moediff.config.loading import load_config
from moediff.files import read_json
from moediff.recipes.denoise.presets import PretrainConfig
from tests.support.commands import succeed
from tests.support.hub import require_model
from tests.support.ranks import ROOT


def config_of(recipe):
    return load_config(PretrainConfig, *Study().settings(Run(recipe, 1e-3)))


def power_law(scale, teacher=0):
    """The distance is scale / compute."""
    return [Score(flops, scale / flops, flops, (1 + teacher) * flops) for flops in (1, 2, 4, 8)]


def test_the_compute_is_interpolated_on_a_power_law_and_never_extrapolated():
    found = [compute_to_reach(power_law(24), target, "flops") for target in (100, 8, 3)]
    assert found == pytest.approx([1, 3, 8])
    with pytest.raises(ValueError, match="never falls"):
        compute_to_reach(power_law(24), 2.9, "flops")


def test_shares_are_of_the_mean_of_the_published_seeds_at_their_chosen_rate():
    curves = {Run(PUBLISHED, 1, seed): power_law(scale) for seed, scale in enumerate((70, 90))}
    curves |= {Run(PUBLISHED, 2): power_law(500), Run(FAST, 2): power_law(20, teacher=3)}
    results = Results(curves, {PUBLISHED: 1, FAST: 2})
    assert (
        "needs 25% of the compute to reach the published one's final distance of 10.00" in results.verdict()
    )
    assert results.share_of_compute(curves[Run(FAST, 2)], "flops_with_teacher") == pytest.approx(1)
    assert results.share_of_compute(curves[Run(PUBLISHED, 2)]) == pytest.approx(500 / 80)


def test_a_recipe_that_ends_above_the_published_score_is_compared_at_its_own_and_does_not_reach_it():
    short = power_law(40)[:2]
    results = Results({Run(PUBLISHED, 1): power_law(80), Run(FAST, 1): short}, {PUBLISHED: 1, FAST: 1})
    assert results.share_of_compute(short) == pytest.approx(0.5)
    assert "does not reach" in results.verdict()


@pytest.mark.parametrize("recipe", [FAST, *METHODS])
def test_every_run_has_the_published_ones_size_data_and_scoring(recipe):
    config, published = config_of(recipe), config_of(PUBLISHED)
    for key in "depth", "hidden_size", "patch_size", "moe":
        assert getattr(config.model, key) == getattr(published.model, key)
    assert (config.data, config.eval, config.sample) == (published.data, published.eval, published.sample)
    same_length = {"output_dir": published.output_dir, "train": published.train}
    assert config.model_copy(update=same_length) != published


@pytest.mark.slow
@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs Fashion-MNIST")
def test_the_command_scores_every_run(tmp_path):
    for name in "facebook/dinov2-small", "microsoft/resnet-50":
        require_model(name, "config.json", "model.safetensors")
    command = sys.executable, "-m", "demos.compare_methods", "--quick"
    succeed(*command, cwd=tmp_path, timeout=900, PYTHONPATH=ROOT)

    scores = read_json(tmp_path / QUICK.folder / "results.json")["scores"]
    assert len(scores) == len(CONFIGS) * (len(QUICK.rates) + QUICK.seeds - 1) + len(METHODS)
    assert all([score["step"] for score in curve] == [1, 2] for curve in scores.values())
    with Image.open(tmp_path / QUICK.folder / "chart.png") as chart:
        assert chart.width > chart.height
