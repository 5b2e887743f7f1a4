import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch

from moediff.data import stream
from moediff.data.files.index import stored_index
from tests.support.images import flip_byte, opened, png, read_all, save_images, settle
from tests.support.ranks import Ranks, wait_for


@pytest.fixture
def root(tmp_path):
    return settle(save_images(tmp_path / "images", 6))


@pytest.fixture
def listed(monkeypatch):
    """The names of the folders that have really been listed."""
    names, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: names.append(path.name) or scandir(path))
    return names


def test_a_second_start_lists_no_class_and_nothing_is_written_among_the_data(root, listed):
    first = opened("folder", root)
    assert "bee" in listed
    listed.clear()
    second = opened("folder", root)

    assert listed == []
    assert second.fingerprint == first.fingerprint
    np.testing.assert_equal(read_all(second), read_all(first))
    assert {path.stat().st_mtime for path in (root, *root.iterdir())} == {1e9}


@pytest.mark.parametrize(
    ("change", "samples"),
    [
        (lambda root: (root / "bee/new.png").write_bytes(png(9)), 7),
        (lambda root: (root / "bee/002.png").unlink(), 5),
        (lambda root: (root / "bee/002.png").rename(root / "bee/009.png"), 6),
        (lambda root: (root / "bee/002.png").rename(root / "ant/002.png"), 6),
        (lambda root: (root / "bee").rename(root / "zebra"), 6),
        (lambda root: shutil.rmtree(root / "ant"), 4),
        (lambda root: shutil.rmtree(root) or save_images(root, 9), 9),
    ],
)
def test_no_change_leaves_the_index_stale_even_if_the_dates_are_put_back(root, change, samples):
    before = opened("folder", root)
    (clock := root.with_name("clock")).touch()
    changed = max(path.stat().st_ctime_ns for path in root.iterdir())
    wait_for(lambda: clock.touch() or clock.stat().st_ctime_ns > changed)
    change(root)
    after = opened("folder", settle(root))
    assert after.fingerprint != before.fingerprint
    assert len(read_all(after)[0]) == samples


def test_another_path_has_its_own_index_and_one_being_written_to_has_none(root, tmp_path, indexes):
    other = save_images(tmp_path / "other", 9)
    assert len(opened("folder", other)) == 9
    assert not indexes.exists()
    assert [len(opened("folder", path)) for path in (root, settle(other), root)] == [6, 9, 6]
    assert len(list(indexes.glob("*.safetensors"))) == 2


@pytest.mark.parametrize("spoil", [lambda path: flip_byte(path, -3), lambda path: os.truncate(path, 50)])
def test_a_damaged_index_is_made_again(root, indexes, spoil):
    expected = read_all(opened("folder", root))
    (path,) = indexes.glob("*.safetensors")
    sound = path.read_bytes()
    spoil(path)
    np.testing.assert_equal(read_all(opened("folder", root)), expected)
    assert path.read_bytes() == sound


def test_indexes_that_are_long_unused_are_deleted(root, tmp_path, indexes):
    opened("folder", root)
    old = set(settle(indexes).iterdir())
    opened("folder", settle(save_images(tmp_path / "other", 3)))
    assert old
    assert not old & set(indexes.iterdir())


def test_without_a_cache_folder_the_data_are_listed_with_a_warning(root, indexes, warned):
    indexes.parent.write_text("a file in the way")
    assert len(opened("folder", root)) == 6
    assert "XDG_CACHE_HOME" in warned()[0]


def index_on_a_rank(root, home):
    os.environ["XDG_CACHE_HOME"] = str(home)
    (root.parent / f"started-{os.environ['RANK']}").touch()

    def build():
        print("listing", flush=True)
        wait_for(lambda: len(list(root.parent.glob("started-*"))) == 3)
        return {"values": np.arange(3)}

    print(stored_index("test", [root], build)["values"], flush=True)


def test_one_rank_lists_while_the_others_wait(root, tmp_path):
    with Ranks(3, tmp_path, index_on_a_rank, root, tmp_path / "home") as started:
        output = started.expect(0, 0, 0)
    assert (output.count("listing"), output.count("[0 1 2]")) == (1, 3)


def test_an_open_folder_holds_no_python_object_for_each_file(tmp_path):
    """Workers share arrays with their rank, but copy each page of objects that they touch."""
    (tmp_path / "class").mkdir()
    for number in range(2000):
        (tmp_path / f"class/{number:08d}.jpg").touch()
    opened("folder", settle(tmp_path))
    tracemalloc.start()
    source = opened("folder", tmp_path)
    blocks = tracemalloc.take_snapshot().traces
    tracemalloc.stop()
    assert len(blocks) < len(source) / 10
    assert sum(block.size for block in blocks) < 40 * len(source)


class ShufflesMade:
    bucketing = None

    def __len__(self):
        return 10

    def example(self, index, random):
        return {"made": torch.tensor(stream._shuffle.cache_info().misses)}


def test_workers_make_no_shuffle_of_their_own():
    stream._shuffle.cache_clear()
    examples = stream.ExampleStream(ShufflesMade(), seed=0)
    batches = stream.micro_batches(examples, first=8, size=4, stride=4, workers=1, pin_memory=False)
    assert next(batches)["made"].tolist() == [1] * 4  # The rank's, from before the fork.
