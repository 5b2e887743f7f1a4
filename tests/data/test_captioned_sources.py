import csv
import json
import logging
import shutil
import threading
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from moediff.config.section import validate
from moediff.data.config import DataConfig
from moediff.data.encoders.vae import Vae
from moediff.data.files import caption_files, threaded_reading
from moediff.data.images import cover_crop
from moediff.data.listed_source import ListedSource
from moediff.data.source import ModelInput, View, fit_length, open_source
from moediff.errors import UserError
from tests.support.images import settle

AWKWARD = ['a "quoted", it\'s true', "AC/DC ../up \\ ${seed}", "🦊 naïve 猫", "", "two\nlines\u2028apart"]
EVERY_CAPTION = View(caption=None)


def opened(kind, path, vae=None, side=16, **keys):
    config = validate(DataConfig, {"kind": kind, "path": path and str(path), **keys})
    shape = (4, side // 2, side // 2) if vae else (3, side, side)
    return open_source(config, ModelInput(shape, vae, "text", patch_size=2, caption_width=6))


def captions(source):
    return [list(source.read(index, EVERY_CAPTION).captions) for index in range(len(source))]


def save_image(path, size=(16, 16), grey=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size[::-1], (grey,) * 3).save(path, **options)


def grey_of(sample):
    return round(float(sample.values.mean() + 1) * 127.5)


@pytest.fixture
def images(tmp_path):
    for number in range(len(AWKWARD)):
        save_image(tmp_path / f"{number}.png", grey=number)
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["txt", "jsonl", "csv", "semicolons", "data_info"])
def test_awkward_captions_are_read_as_they_were_written(images, form, encoding):
    def write(name, text):
        (images / name).write_text(text, encoding, newline="\r\n")

    rows = [{"file_name": f"{number}.png", "text": text} for number, text in enumerate(AWKWARD)]
    if form == "txt":
        for number, text in enumerate(AWKWARD):
            write(f"{number}.{'TXT' if number else 'txt'}", f" {text}\n")
    elif form == "jsonl":
        write("metadata.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in rows))
    elif form == "data_info":
        records = [
            {"path": f"../{r['file_name']}", "prompt": r["text"], "height": 16, "width": 16} for r in rows
        ]
        (images / "InternData").mkdir()
        (images / "InternImgs").mkdir()
        write("InternData/data_info.json", json.dumps(records, ensure_ascii=False, indent=1))
    else:
        with (images / "metadata.csv").open("w", encoding=encoding, newline="") as file:
            header = [["My images"], [], [" File_Name", "Text"]] if form == "semicolons" else [list(rows[0])]
            writer = csv.writer(file, delimiter=";" if form == "semicolons" else ",")
            writer.writerows([*header, *(row.values() for row in rows), ["", ""]])
    source = opened({"txt": "captioned_folder", "data_info": "pixart"}.get(form, "metadata"), images)
    assert captions(source) == [[text] for text in AWKWARD]
    assert [grey_of(source.read(index, View())) for index in range(5)] == [0, 1, 2, 3, 4]


def test_folders_sort_naturally_and_can_take_captions_from_names_or_a_prompt(tmp_path, warned):
    for name in ("a/10.png", "a/2.JPG", "a/red-fox_3.png", "b/1.png"):
        save_image(tmp_path / name)
    (tmp_path / "a/10.txt").write_text("ten")
    (tmp_path / "a/._10.png").write_text("macOS")

    def read(**keys):
        return [text for (text,) in captions(opened("captioned_folder", tmp_path, **keys))]

    assert read(parts=["a"]) == ["", "ten", ""]
    assert warned() == [f"2 image(s) have no .txt file and so an empty caption, such as {tmp_path}/a/2.JPG."]
    named = read(parts=["b", "a"], caption_from_name=True, caption_prefix="art of ")
    assert named == ["art of 1", "art of 2", "art of 10", "art of red fox"]
    assert read(parts=["b"], prompt="sks") == ["sks"]
    assert read() == ["", "ten", "", ""]
    with pytest.raises(UserError, match=r"has no images, .* 'data\.parts=\[.a.\]"):
        read(subfolders=False)


def test_the_fingerprint_follows_captions_and_survives_a_move(tmp_path):
    save_image(tmp_path / "a/1.png")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert len({opened("captioned_folder", tmp_path / name).fingerprint for name in "ab"}) == 1
    (tmp_path / "b/1.txt").write_text("new")
    assert len({opened("captioned_folder", tmp_path / name).fingerprint for name in "ab"}) == 2


def test_metadata_may_have_other_columns_and_lists_of_captions(tmp_path):
    save_image(tmp_path / "train/in/0.png")
    rows = [{"img": "in\\0.png", "alt": alt} for alt in (["a", "b", "c"], [], None, "half \ud83e")]
    (tmp_path / "train/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for ratio, shares in ((None, [4, 4, 4]), (0.5, [6, 3, 3]), (1, [12, 0, 0])):
        source = opened(
            "metadata", tmp_path, image_column="img", caption_column="alt", real_prompt_ratio=ratio
        )
        picked = [source.read(0, View(caption=(turn + 0.5) / 12)).captions[0] for turn in range(12)]
        assert list(map(picked.count, "abc")) == shares
    assert captions(source) == [["a", "b", "c"], [""], [""], ["half \ufffd"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "metadata.jsonl",
            b'\n{"file_name": "0.png", "text": "a "b""}',
            "line 2, column 36, is not valid JSON",
        ),
        (
            "metadata.jsonl",
            b'{"file_name": "0.png", "caption": ""}',
            "line 1, has no text, only file_name, capt",
        ),
        (
            "metadata.jsonl",
            b'{"file_name": "0.png", "text": 7}',
            "line 1: a caption should be text, but is 7",
        ),
        ("metadata.jsonl", b'{"file_name": null, "text": ""}', "line 1, should name an image"),
        ("metadata.jsonl", b'["0.png"]', "line 1, should hold one JSON object"),
        ("metadata.jsonl", b"\n", "lists no images"),
        (
            "metadata.csv",
            b'file_name,text\n0.png,"a\nb"\n1.png,a, b\n',
            "line 4, is not valid CSV: it has 3 cells",
        ),
        ("metadata.csv", b'file_name,text\n0.png,"open\n1.png,b\n', "line 2, is not valid CSV"),
        ("metadata.csv", b"file_name,text\n0.png,caf\xe9\n", "line 2, is not UTF-8"),
        ("metadata.csv", b"image,text\n0.png,a\n", "has no file_name, only image, text.* data.image_column"),
        ("data_info.json", b'[{"path": "0.png", "prompt": "a", "height": 0, "width": 4}]', "record 1, needs"),
        ("data_info.json", b"{}", "should hold a list of records"),
        ("data_info.json", b"[" * 100_000, "is not valid JSON"),
        ("1.txt", "a".encode("utf-16-le"), "holds NUL bytes"),
        ("1.txt", b"a" * 70_000, "may have 65,536 characters"),
    ],
    ids=range(15),
)
def test_a_faulty_list_is_refused_with_its_place(images, name, content, message):
    (images / name).write_bytes(content)
    kind = {"data_info.json": "pixart", "1.txt": "captioned_folder"}.get(name, "metadata")
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        opened(kind, images)


@pytest.mark.parametrize("resampling", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize(("place", "left"), [(None, 7), ((0, 0), 0), ((0.999, 0.999), 14)])
def test_a_crop_is_a_resize_that_covers_the_size_and_then_a_cut(resampling, place, left):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 95, 3), dtype=np.uint8))
    wanted = image.resize((38, 20), resampling).crop((left, 0, left + 24, 20))
    assert np.abs(np.asarray(cover_crop(image, (20, 24), resampling, place), int) - wanted).max() <= 1


def test_buckets_follow_the_image_as_a_viewer_shows_it(tmp_path, warned):
    turned = Image.Exif()
    turned[0x0112] = 6
    save_image(tmp_path / "0.jpg", (30, 60), 100, exif=turned)
    save_image(tmp_path / "1.png", (30, 60), 100)
    (tmp_path / "2.png").write_bytes(b"cut short")
    source = opened("captioned_folder", tmp_path, side=64, buckets=True, prompt="")
    samples = [source.read(index, View()) for index in range(3)]
    assert [sample.values.shape for sample in samples] == [(3, 88, 44), (3, 44, 88), (3, 64, 64)]
    assert [sample.original_size for sample in samples[:2]] == [(60, 30), (30, 60)]
    assert "2.png: it is no JPEG" in warned()[0]
    assert grey_of(samples[2]) == 100


def test_many_files_are_read_in_threads_and_again_only_after_a_change(tmp_path, monkeypatch):
    for number in range(3):
        save_image(tmp_path / f"{number}.png", (30, 60))
        (tmp_path / f"{number}.txt").write_text(f"🦊 {number}")
    (tmp_path / "2.png").write_bytes(b"")
    reads, log = [], Mock(logging.Logger)

    def noted(function):
        def call(*arguments):
            reads.append(threading.current_thread())
            return function(*arguments)

        return call

    monkeypatch.setattr(caption_files, "read_text", noted(caption_files.read_text))
    monkeypatch.setattr(ListedSource, "measure", noted(ListedSource.measure))
    for name, value in (("MANY", 3), ("FILES_IN_A_TASK", 2), ("logger", log)):
        monkeypatch.setattr(threaded_reading, name, value)

    def start():
        reads.clear()
        source = opened("captioned_folder", tmp_path, side=64, buckets=True)
        at_start = list(reads)
        found = [(source.caption(n), source.buckets.ratios[source.bucket_of[n]]) for n in range(3)]
        reads[:] = at_start
        return found

    settle(tmp_path)
    assert start() == [("🦊 0", 0.5), ("🦊 1", 0.5), ("🦊 2", 1)]
    assert threading.main_thread() not in reads
    for doing in ("captions", "image sizes"):
        log.info.assert_any_call("Reading %s: %s files.", doing, "3")
    assert start() == [("🦊 0", 0.5), ("🦊 1", 0.5), ("🦊 2", 1)]
    assert len(reads) == 1  # The unreadable image.

    (tmp_path / "1.txt").write_text("edited in place")
    save_image(tmp_path / "0.png", (60, 30))
    settle(tmp_path)
    assert start() == [("🦊 0", 2), ("edited in place", 0.5), ("🦊 2", 1)]


def test_the_digits_are_captioned_with_their_names():
    source = opened("captioned_digits", None, side=8)
    assert len(source) == 1797
    assert source.read(7, EVERY_CAPTION).captions == [
        "a handwritten seven",
        "the digit seven",
        "the number 7",
    ]


SIGMA = ("caption_features_new", "img_sdxl_vae_features_16resolution_ms_new")
RECORDS = [
    {"path": "a/x.png", "height": 40, "width": 40, "prompt": "Short", "sharegpt4v": "Long"},
    {"path": "b/y.png", "height": 20, "width": 20, "prompt": "Second", "sharegpt4v": " "},
    {"path": "b/z.png", "height": 20, "width": 40, "prompt": "Wide"},
    {"path": "tall.png", "height": 100, "width": 20, "prompt": "Left out"},
]


@pytest.fixture
def sdxl_vae(vae):
    return Vae(vae.module, scaling=0.13025)


def save_pixart(root, folders=SIGMA, names=("a_x", "y", "b_z"), lists=("data_info.json",), wide=(6, 12)):
    """Every stored value says which record it belongs to, and is 10 more for the long caption."""
    data = root / "InternData"
    for name in (*folders, "sharegpt4v_caption_features_new", "partition"):
        (data / name).mkdir(parents=True)
    for number, file in enumerate(lists):
        (data / file).write_text(json.dumps(np.array_split(RECORDS, len(lists))[number].tolist()))
    for number, (name, record) in enumerate(zip(names, RECORDS, strict=False)):
        save_image(root / "InternImgs" / record["path"], (record["height"], record["width"]), number)
        features = np.full((1, 3, 6), number, dtype=np.float16)
        mask = np.array([[1, 1, 0]], dtype=np.int16)
        np.savez(data / folders[0] / name, caption_feature=features, attention_mask=mask)
        np.savez_compressed(data / "sharegpt4v_caption_features_new" / name, caption_feature=features + 10)
        size = wide if number == 2 else (8, 8)
        np.save(
            data / folders[1] / name, np.concatenate([np.full((4, *size), number), np.full((4, *size), 0.5)])
        )
    return data


@pytest.mark.parametrize("stored_latents", [False, True])
@pytest.mark.parametrize("stored_captions", [False, True])
def test_pixarts_stored_features_are_chosen_independently(
    tmp_path, sdxl_vae, warned, stored_latents, stored_captions
):
    save_pixart(tmp_path)
    keys = {"stored_latents": stored_latents, "stored_captions": stored_captions}
    source = opened("pixart", tmp_path, sdxl_vae, buckets=True, **keys)
    assert warned() == ["1 record(s) are left out, as their ratio is above data.max_ratio."]
    wide = source.read(2, View())
    assert wide.original_size == (20, 40)
    if stored_latents:
        assert np.array_equal([wide.values, wide.std], [np.full((4, 6, 12), 2), np.full((4, 6, 12), 0.5)])
    else:
        assert (wide.values.shape, grey_of(wide), wide.std) == ((3, 12, 24), 2, None)
    if stored_captions:
        found = [[(one["caption"].mean(), one["mask"].sum()) for one in each] for each in captions(source)]
        assert found == [[(0, 2), (10, 3)], [(1, 2)], [(2, 2)]]
    else:
        assert captions(source) == [["Short", "Long"], ["Second"], ["Wide"]]


@pytest.mark.parametrize(
    ("buckets", "folders"),
    [
        (False, ("caption_features_new", "img_sdxl_vae_features_16resolution_new")),
        (False, ("caption_feature_wmask", "img_vae_features_16resolution/noflip")),
        (True, ("caption_features", "img_vae_fatures_16_multiscale/ms")),
    ],
)
def test_the_other_published_layouts_are_found(tmp_path, vae, sdxl_vae, buckets, folders):
    vae = sdxl_vae if "sdxl" in folders[1] else vae
    lists = ["partition/one.json", "two.json"]
    data = save_pixart(tmp_path, folders, lists=lists, wide=(6, 12) if buckets else (8, 8))
    shutil.rmtree(tmp_path / "InternImgs")
    shutil.rmtree(data / "sharegpt4v_caption_features_new")
    keys = {
        "stored_latents": True,
        "stored_captions": True,
        "buckets": buckets,
        "parts": ["one.json", "two.json"],
    }
    with pytest.raises(UserError, match=r"no folder sharegpt4v.* data\.real_prompt_ratio=1"):
        opened("pixart", data, vae, **keys)
    source = opened("pixart", data, vae, real_prompt_ratio=1, **keys)
    assert [source.read(index, View()).values.mean() for index in range(3)] == [0, 1, 2]
    assert [one["caption"].mean() for (one,) in captions(source)] == [0, 1, 2]


def test_the_vae_decides_which_latents_are_read(tmp_path, vae, sdxl_vae):
    data = save_pixart(tmp_path)
    alpha = data / "img_vae_fatures_16_multiscale/ms"

    def latent(vae):
        return (
            opened("pixart", tmp_path, vae, stored_latents=True, buckets=True).read(0, View()).values.mean()
        )

    with pytest.raises(UserError, match=r"ms_new holds the latents of another VAE, SDXL's.* 0\.18215"):
        latent(vae)
    alpha.mkdir(parents=True)
    np.save(alpha / "a_x", np.full((8, 8, 8), 7))
    assert (latent(vae), latent(sdxl_vae)) == (7, 0)
    shutil.rmtree(data / SIGMA[1])
    with pytest.raises(UserError, match="ms holds the latents of another VAE, Stable Diffusion's"):
        latent(sdxl_vae)


def test_short_features_repeat_their_last_row_under_a_mask():
    features = {"caption": np.array([[1.0], [2.0]]), "mask": np.array([1, 1])}
    assert {name: one.tolist() for name, one in fit_length(features, 3).items()} == {
        "caption": [[1], [2], [2]],
        "mask": [1, 1, 0],
    }
    assert fit_length(features, 1)["caption"].tolist() == [[1]]


def test_a_missing_or_faulty_feature_file_names_its_record(tmp_path, sdxl_vae, warned):
    data = save_pixart(tmp_path)

    def read(index, **keys):
        keys |= {"stored_latents": True, "stored_captions": True, "buckets": True, "max_ratio": 2}
        return opened("pixart", tmp_path, sdxl_vae, **keys).read(index, View())

    (data / SIGMA[0] / "a_x.npz").unlink()
    missing = f"Cannot read {data / SIGMA[0]}/a_x.npz (data_info.json, record 1): there is no such file."
    replaced = read(0)
    assert (replaced.values.mean(), replaced.captions[0]["caption"].mean()) == (1, 1)
    assert warned()[-1] == f"{missing} Another sample takes its place."
    with pytest.raises(UserError, match=r"record 1\).*\n.*allows 0"):
        read(0, max_unreadable=0)

    # Alone in its bucket, it has no substitute.
    for values, cause in (
        (np.zeros((8, 8, 8)), "it holds 8×8×8, not 8×6×12"),
        (np.full((8, 6, 12), np.nan), "some of its values are not finite"),
        (np.array([print]), "Object arrays cannot be loaded"),
    ):
        np.save(data / SIGMA[1] / "b_z", values)
        with pytest.raises(
            UserError, match=rf"b_z.npy \(data_info.json, record 3\): {cause}.*\nNo file tried"
        ):
            read(2)


@pytest.mark.parametrize(("key", "file"), [("stored_latents", "y.npy"), ("stored_captions", "y.npz")])
def test_features_named_by_a_stem_that_two_images_share_are_refused_at_once(tmp_path, sdxl_vae, key, file):
    data = save_pixart(tmp_path)
    (data / "data_info.json").write_text(json.dumps([*RECORDS, RECORDS[1] | {"path": "c/y.png"}]))
    with pytest.raises(UserError, match=rf"{file} may belong to b/y.png \(data_info.json, record 2\) or to"):
        opened("pixart", tmp_path, sdxl_vae, buckets=True, **{key: True})
    for name in ("b_", "c_"):
        for stored in list(data.glob(f"*/{file}")):
            shutil.copy(stored, stored.with_name(name + file))
    assert len(opened("pixart", tmp_path, sdxl_vae, buckets=True, **{key: True})) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "metadata", "stored_latents": True}, "data.stored_latents is for data.kind=pixart"),
        ({"kind": "pixart", "stored_latents": True, "flip": True}, "data.flip must be false"),
        ({"kind": "captioned_cache", "random_crop": True}, "data.random_crop must be false"),
        ({"kind": "pixart", "stored_captions": True, "prompt": "a"}, "data.stored_captions must be false"),
        ({"kind": "captioned_digits"}, "reads no files"),
        (
            {"kind": "folder", "prompt": "a"},
            "data.prompt is for data.kind=captioned_digits, .* set it to null",
        ),
        ({"kind": "webdataset", "parts": ["a"]}, r"data.parts is for .*, not webdataset.* set it to \[\]"),
        ({"kind": "npz", "buckets": True}, "data.buckets is for"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        validate(DataConfig, {"path": "somewhere", **keys})
