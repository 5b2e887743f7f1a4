import json
import shutil
from pathlib import Path

import pytest

from moediff.checkpoint.best import Score, mark_best, require_free_link, steps_to_keep, write_score
from moediff.checkpoint.folders import checkpoint_folder, find_checkpoint
from moediff.errors import UserError
from moediff.recipes.registry import load_recipe_config
from tests.support.lora import TINY_LORA, lora_recipe
from tests.support.report import save_recipe, save_run

OLD, NEW = {"samples": 1}, {"samples": 2}


def save(run, step, distance=None, settings=OLD):
    (folder := checkpoint_folder(run, step)).mkdir(parents=True)
    (folder / "manifest.json").write_text(json.dumps({}))
    if distance is not None:
        write_score(folder, Score(distance=distance, settings=settings))
    return folder


def test_the_link_follows_the_settings_and_survives_a_move(tmp_path):
    run = tmp_path / "run"
    for step, distance in enumerate([3, 2, None, 2], 1):
        save(run, step, distance)
    assert [mark_best(run, settings) for settings in (OLD, NEW, None)] == [2, 2, 2]
    save(run, 5, 9, NEW)
    assert [mark_best(run, settings) for settings in (NEW, None, OLD, None)] == [5, 5, 2, 2]
    moved = run.rename(tmp_path / "moved")
    assert find_checkpoint(moved / "best") == checkpoint_folder(moved, 2)


def test_the_best_of_all_settings_and_unreadable_scores_are_kept(tmp_path):
    for step, (distance, settings) in enumerate([(3, OLD), (2, OLD), (9, NEW), (8, NEW), (None, NEW)], 1):
        save(tmp_path, step, distance, settings)
    assert steps_to_keep(tmp_path) == {2, 4}
    write_score(checkpoint_folder(tmp_path, 2), Score(distance=10, settings=NEW))
    assert steps_to_keep(tmp_path) == {2, 4}
    (checkpoint_folder(tmp_path, 4) / "score.json").write_text("")
    assert (steps_to_keep(tmp_path), mark_best(tmp_path, NEW)) == ({2, 3, 4}, 3)


def test_a_link_whose_checkpoint_is_gone_is_removed(tmp_path):
    save(tmp_path, 1)
    folder = save(tmp_path, 2, 1.0)
    mark_best(tmp_path, OLD)
    shutil.rmtree(folder)
    assert mark_best(tmp_path, OLD) is None
    assert not (tmp_path / "best").is_symlink()
    with pytest.raises(UserError, match=r"once eval\.every has scored"):
        find_checkpoint(tmp_path / "best")


def test_a_users_own_best_is_never_replaced(tmp_path):
    save(tmp_path, 1, 1.0)
    (tmp_path / "best").write_text("notes")
    assert mark_best(tmp_path, OLD) == 1
    assert (tmp_path / "best").read_text() == "notes"
    with pytest.raises(UserError, match="unknown origin"):
        require_free_link(tmp_path)


def test_a_run_keeps_its_base_when_the_link_moves_on(tmp_path):
    first = find_checkpoint(base := save_run(tmp_path / "base", "dense"))
    write_score(first, Score(distance=2, settings=OLD))
    mark_best(base, OLD)
    recipe = lora_recipe(tmp_path / "lora", base / "best")
    save_recipe(tmp_path / "lora", recipe, recipe.initial_weights())
    save(base, 99, 1.0)
    assert mark_best(base, OLD) == 99
    overrides = [f"output_dir={tmp_path / 'lora'}", f"base.path={base / 'best'}"]
    assert Path(load_recipe_config(str(TINY_LORA), overrides, print).base.path) == first
