"""EDM2's, REPA's and fast-DiT's layouts, nested classes and flat folders."""

import io
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch

from moediff.cli.main import main
from moediff.data.config import VaeConfig
from moediff.data.encoders.vae import load_vae
from moediff.data.source import View
from moediff.errors import UserError
from tests.support.images import (
    CLASSES,
    assert_same_samples,
    flip_byte,
    opened,
    opened_for,
    png,
    read_all,
    save_images,
    settle,
)
from tests.support.runs import TINY
from tests.support.vae import save_small_vae

COUNT = 12
LABELS = [number * len(CLASSES) // COUNT for number in range(COUNT)]
LATENT = (4, 8, 8)


@pytest.fixture
def twin(tmp_path):
    return opened("folder", save_images(tmp_path / "plain", COUNT))


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def moments(number):
    return np.random.default_rng(number).random((8, 8, 8), dtype=np.float32)


def as_edm2(content=png, name="img{:08d}.png"):
    """The folders are runs of five files, and have nothing to do with the classes."""
    files = {f"{number // 5:05d}/{name.format(number)}": content(number) for number in range(COUNT)}
    return files | {"dataset.json": json.dumps({"labels": list(zip(files, LABELS, strict=True))}).encode()}


def edm2_latents(batch=()):
    return as_edm2(lambda number: npy(moments(number).reshape(*batch, 8, 8, 8)), "img-mean-std-{:08d}.npy")


def save(root, files, method=zipfile.ZIP_STORED):
    if root.suffix == ".zip":
        with zipfile.ZipFile(root, "w", method) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return root
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


@pytest.mark.parametrize(
    ("name", "method"), [("set", 0), ("set.zip", zipfile.ZIP_STORED), ("set.zip", zipfile.ZIP_DEFLATED)]
)
def test_dataset_json_gives_the_labels_in_a_folder_or_an_archive(tmp_path, twin, warned, name, method):
    source = opened("folder", save(tmp_path / name, as_edm2(), method))
    assert_same_samples(source, twin)
    assert (source.num_classes, source.class_names, warned()) == (3, None, [])
    assert source.fingerprint == opened("folder", save(tmp_path / "unpacked", as_edm2())).fingerprint


def test_the_first_releases_runs_keep_the_folders_as_classes(tmp_path, warned):
    source = opened("folder", save(tmp_path, as_edm2()), reading=1)
    assert source.class_names == ["00000", "00001", "00002"]
    assert "dataset.json" in warned()[0]


def test_edited_labels_are_noticed_and_a_part_keeps_the_number_of_classes(tmp_path, warned):
    before = opened("folder", settle(save(tmp_path, as_edm2())))
    (tmp_path / "dataset.json").write_text((tmp_path / "dataset.json").read_text().replace(" 2]", " 7]"))
    os.utime(tmp_path / "dataset.json", (1e9, 1e9))
    assert opened("folder", tmp_path).fingerprint != before.fingerprint

    for folder in "00001", "00002":
        shutil.rmtree(tmp_path / folder)
    part = opened("folder", tmp_path)
    assert (len(part), part.num_classes) == (5, 8)
    assert warned()[0].startswith("7 file(s) that dataset.json lists are not in")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": null}', "has no labels, and the model is conditioned on labels"),
        ('{"labels": [["00000/img00000000.png", 0]]}', "has no label for 00000/img00000001.png"),
        ('{"labels": [["a.png", [0.5, 0.5]]]}', "entry 1, is .* a whole number"),
        ('{"labels": [["a.png", 1], ["a.png", 2]]}', "gives a.png two labels"),
        ('{"labels": [', "is not valid JSON"),
    ],
)
def test_faulty_labels_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=f"dataset.json.*{message}"):
        opened("folder", save(tmp_path, as_edm2() | {"dataset.json": text.encode()}))


def test_a_damaged_archive_is_named(tmp_path, warned):
    flip_byte(archive := save(tmp_path / "set.zip", as_edm2()), 200)
    read_all(opened("folder", archive))
    assert f"00000/img00000000.png in {archive}: it does not match its checksum" in warned()[0]
    os.truncate(archive, 5000)
    with pytest.raises(UserError, match=r"set\.zip is not .* a whole zip archive.*copy the archive again"):
        opened("folder", archive)


@pytest.mark.parametrize(("name", "batch"), [("repa/vae-sd", (1,)), ("edm2.zip", ())])
def test_edm2s_latents_are_a_mean_and_a_std(tmp_path, vae, name, batch):
    source = opened("npy", save(tmp_path / name, edm2_latents(batch)), LATENT, vae)
    samples = [source.read(number, View()) for number in range(COUNT)]
    np.testing.assert_equal([np.concatenate(one[:2]) for one in samples], list(map(moments, range(COUNT))))
    assert [one.label for one in samples] == LABELS
    with pytest.raises(UserError, match=r"no latents of mirrored images\. Set data\.flip=false"):
        opened("npy", tmp_path / name, LATENT, vae, flip=True)
    with pytest.raises(UserError, match="holds a latent of 8×8×8, but a model of 4×4×4 needs 8×4×4"):
        opened("npy", tmp_path / name, (4, 4, 4), vae).read(0, View())


def test_repas_folder_gives_its_images_or_its_latents_and_never_two_classes(tmp_path, twin, vae):
    save(tmp_path / "repa/images", as_edm2())
    save(tmp_path / "repa/vae-sd", edm2_latents())
    assert_same_samples(opened("folder", tmp_path / "repa"), twin)
    assert len(opened("npy", tmp_path / "repa", LATENT, vae)) == COUNT
    with pytest.raises(UserError, match=r"can be read in 2 ways(?s:.*)kind=folder(?s:.*)kind=npy"):
        opened("auto", tmp_path / "repa")
    (tmp_path / "repa/images").rename(tmp_path / "repa/img256")
    with pytest.raises(UserError, match=r"img256 is a data set of its own.* Set data\.path="):
        opened("folder", tmp_path / "repa")


def test_the_cache_repacks_them_without_mirrored_latents(tmp_path):
    vae = load_vae(VaeConfig(path=str(save_small_vae(tmp_path / "vae"))))[0]
    keys = ["model.in_channels=4", f"vae.path={tmp_path / 'vae'}", "output_dir=unused", "data.flip=false"]
    path = save(tmp_path / "set.zip", edm2_latents())
    assert (
        main(["cache", "--config", str(TINY), *keys, f"data.path={path}", f"--out={tmp_path / 'cache'}"]) == 0
    )
    np.testing.assert_equal(
        *(read_all(opened("auto", each, LATENT, vae)) for each in (path, tmp_path / "cache"))
    )
    with pytest.raises(UserError, match="made without mirrored images"):
        opened("cache", tmp_path / "cache", LATENT, vae, flip=True)


def as_fast_dit():
    files = {f"imagenet256_features/{n}.npy": npy(moments(n)[None, :4]) for n in range(COUNT)}
    return files | {f"imagenet256_labels/{n}.npy": npy(np.array([LABELS[n]])) for n in range(COUNT)}


@pytest.mark.parametrize("folder", ["", "imagenet256_features"])
def test_fast_dits_latents_reach_the_model_unchanged(tmp_path, vae, folder):
    source = opened("auto", save(tmp_path, as_fast_dit()) / folder, LATENT, vae)
    for number in range(COUNT):
        mean, std, label, *_ = source.read(number, View())
        seen = vae.latents(torch.tensor(mean), torch.tensor(std), torch.ones(LATENT))
        np.testing.assert_allclose(seen, moments(number)[:4], rtol=1e-6)
        assert label == LABELS[number]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"imagenet256_features/99.npy": b""}, r"have no label of the same name.*99\.npy"),
        ({"imagenet256_labels/3.npy": npy(np.array([1, 2]))}, r"3\.npy should hold one label"),
        ({"imagenet256_labels/3.npy": npy(np.array([{}]))}, r"3\.npy should hold one label"),
        ({"imagenet512_features/0.npy": b""}, "both imagenet256_features and imagenet512_features"),
    ],
)
def test_a_faulty_fast_dit_cache_is_refused(tmp_path, vae, change, message):
    with pytest.raises(UserError, match=message):
        opened("npy", save(tmp_path, as_fast_dit() | change), LATENT, vae)


def test_a_class_takes_in_its_subfolders_and_a_new_one_is_noticed(tmp_path, twin):
    root = save_images(tmp_path / "nested", COUNT)
    (root / "bee/more/still").mkdir(parents=True)
    (root / "bee/007.png").rename(root / "bee/more/still/007.png")
    assert_same_samples(opened("folder", settle(root)), twin)
    assert len(opened("folder", root, reading=1)) == COUNT - 1

    (root / "bee/more/still/008.png").write_bytes(png(0))
    assert len(opened("folder", root)) == COUNT + 1
    (root / "bee/more/loop").symlink_to(root)
    with pytest.raises(UserError, match="loop is a link to a folder that holds it"):
        opened("folder", root)


def test_splits_and_an_outer_folder_are_not_taken_for_classes(tmp_path):
    save_images(tmp_path / "train", 6)
    with pytest.raises(UserError, match=r"train may be the only class, or the 3 folders(?s:.*)data\.path="):
        opened("folder", tmp_path)
    save_images(tmp_path / "val", 6)
    for condition, kind in ("label", "folder"), ("none", "folder"), ("text", "captioned_folder"):
        with pytest.raises(UserError, match=r"more than one split: train and val.*data\.path=.*train"):
            opened_for(condition, kind, tmp_path)


def test_an_unconditional_model_takes_images_at_any_depth(tmp_path, twin):
    names = [f"{'deeper/' * (number // 5)}{number:02d}.png" for number in range(COUNT)]
    flat = save(tmp_path / "flat", {name: png(number) for number, name in enumerate(names)})
    source = opened_for("none", "folder", flat, side=16)
    np.testing.assert_equal(read_all(source), read_all(twin)[:1])
    assert source.num_classes == 0

    shutil.rmtree(flat / "deeper")
    with pytest.raises(UserError, match=r"has images but no class folders(?s:.*)recipe=pixel"):
        opened("folder", flat)
