"""What `moediff eval` reads, and what it refuses before it loads a network."""

import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from moediff.cli.main import main
from moediff.data.images import image_to_sample, samples_to_bytes
from moediff.errors import UserError
from moediff.tools.evaluation import scoring
from moediff.tools.evaluation.archive import Archive
from moediff.tools.evaluation.inputs import open_inputs
from moediff.tools.evaluation.network import Features
from moediff.tools.evaluation.scoring import compare, summarise, summarise_reference


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save_npz(path, *arrays, **named):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, *arrays, **named)
    return Path(path)


def save_images(folder, images, name="{:03}.png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image.squeeze()).save(Path(folder, name.format(index)))
    return Path(folder)


def whole(images):
    return np.concatenate(list(images.batches(4)))


@pytest.fixture(autouse=True)
def good(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_npz("good.npz", noise(9, 8, 8, 3))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_never_in_memory_whole(save):
    images = np.tile(noise(2000, 1, 64, 3), (1, 64, 1, 1))
    save("large.npz", images, np.arange(2000))
    tracemalloc.start()
    count = 0
    for batch in Archive(Path("large.npz")).batches(48):
        assert np.array_equal(batch, images[count : count + 48])
        count += len(batch)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000
    assert peak < images.nbytes / 5


@pytest.mark.parametrize("channels", [1, 3])
def test_a_folder_with_strays_gives_the_pixels_of_its_npz(good, channels):
    images = noise(9, 8, 8, channels)
    folder = save_images("[bilder] é", images, "{:03}.PNG")
    for stray in (".DS_Store", "._000.PNG", "notes.txt"):
        (folder / stray).write_text("no image")
    for stray in (".ipynb_checkpoints", "__MACOSX"):
        save_images(folder / stray, images)
    (samples,), _ = open_inputs([folder], good)
    np.testing.assert_array_equal(whole(samples), images)


def test_grey_images_need_no_channel_axis(good):
    (samples,), _ = open_inputs([save_npz("grey.npz", noise(5, 8, 8))], good)
    np.testing.assert_array_equal(whole(samples), noise(5, 8, 8)[..., None])


def test_class_folders_take_turns(good):
    images = noise(5, 8, 8, 3)
    save_images("set/ants", images[[0, 2, 4]])
    save_images("set/bees", images[[1, 3]])
    (samples,), _ = open_inputs([Path("set")], good)
    np.testing.assert_array_equal(whole(samples), images)


@pytest.mark.parametrize("channels", [1, 3])
def test_photos_are_cropped_as_for_training(channels):
    photos = [noise(*size, 3) for size in [(40, 25), (8, 8), (5, 9), (17, 64)]]
    folder, archive = save_images("photos", photos), save_npz("other.npz", noise(4, 8, 8, channels))
    crops = [image_to_sample(Image.fromarray(photo), (channels, 8, 8)) for photo in photos]
    expected = samples_to_bytes(np.stack(crops))
    np.testing.assert_array_equal(whole(open_inputs([archive], folder)[1]), expected)
    np.testing.assert_array_equal(whole(open_inputs([folder], archive)[0][0]), expected)


def test_a_sweep_is_spread_out_in_order_and_says_what_is_unfinished(good, capsys):
    names = [f"step-{step:08}-guidance-{scale}" for step in (900, 1000) for scale in (1, 1.25, 1.5, 2, 10)]
    for name in names:
        save_npz(f"sweep/{name}/samples.npz", noise(4, 8, 8, 3))
        save_images(f"sweep/{name}/images", noise(1, 8, 8, 3))
    save_images("sweep/step-00002000-guidance-1/images", noise(4, 8, 8, 3))
    sets, _ = open_inputs([Path("sweep"), Path("sweep", names[0])], good)
    assert [samples.path for samples in sets] == [Path("sweep", name, "samples.npz") for name in names]
    assert main(["eval", "sweep", "--reference", "sweep"]) == 2
    printed = capsys.readouterr()
    assert "sweep/step-00002000-guidance-1 is left out" in printed.out
    assert "--reference must be one set" in printed.err


def cut_short():
    Path("bad").write_bytes(Path("good.npz").read_bytes()[:-100])


def with_a_false_count():
    with zipfile.ZipFile("good.npz") as source, zipfile.ZipFile("bad", "w") as target:
        target.writestr("arr_0.npy", source.read("arr_0.npy")[:-192])


def npz_of(*arrays, **named):
    return lambda: save_npz("bad.npz", *arrays, **named).rename("bad")


def a_run():
    save_images("bad/previews", noise(4, 8, 8, 3))
    Path("bad/checkpoints").mkdir()
    Path("bad/config.yaml").touch()


REFUSALS = {
    "There is no bad": lambda: None,
    "not a whole npz file": cut_short,
    "has 1536 bytes for uint8 [9, 8, 8, 3]": with_a_false_count,
    "is float32 [4, 8, 8, 3]": npz_of(np.zeros((4, 8, 8, 3), np.float32)),
    "is uint8 [4, 3, 8, 8]": npz_of(noise(4, 3, 8, 8)),
    "is object [1]": npz_of(np.array([{}])),
    "Fortran order": npz_of(np.asfortranarray(noise(4, 8, 8, 3))),
    "has no arr_0, but images": npz_of(images=noise(4, 8, 8, 3)),
    "has no arr_0, but mu": npz_of(mu=np.zeros(3)),
    "at least 4 images, and bad has 3": npz_of(noise(3, 8, 8, 3)),
    "RGB images of 16×16, but good.npz has RGB images of 8×8": npz_of(noise(4, 16, 16, 3)),
    "limit is 4096": npz_of(noise(4, 1, 4097, 1)),
    "no images, flat or in class folders": lambda: save_images("bad/train/ants", noise(4, 8, 8, 3)),
    "both of its own and in folders": lambda: [save_images(f, noise(4, 8, 8, 3)) for f in ("bad", "bad/a")],
    "Cannot read the image bad/z.jpg": lambda: (save_images("bad", noise(4, 8, 8, 3)) / "z.jpg").touch(),
    "Repeat `moediff sample`": lambda: Path("bad/step-00000001-guidance-1").mkdir(parents=True),
    "bad is a run": a_run,
}


def refusal(capsys, *arguments):
    # With a model that is not there, a missed refusal cannot start a download.
    assert main(["eval", *arguments, "--model", "absent.pth"]) == 2
    message = capsys.readouterr().err
    assert len(message.splitlines()) <= 2
    return message


@pytest.mark.parametrize("cause", REFUSALS)
def test_bad_samples_are_refused_by_cause(cause, capsys):
    REFUSALS[cause]()
    assert cause in refusal(capsys, "bad", "--reference", "good.npz")


def test_sets_without_a_common_size_are_refused(capsys):
    save_images("photos", [noise(side, side, 3) for side in (8, 8, 8, 9)])
    save_npz("wide.npz", noise(4, 8, 12, 3))
    assert "differ in size" in refusal(capsys, "photos", "--reference", "photos")
    assert "cropped to squares" in refusal(capsys, "wide.npz", "--reference", "photos")
    assert "two commands" in refusal(capsys, "good.npz", "wide.npz", "--reference", "photos")


@pytest.mark.parametrize(
    ("out", "cause"), [("good.npz", "ends in .json"), ("good.npz/a.json", "Cannot write")]
)
def test_a_bad_place_for_results_is_refused_first(good, out, cause, capsys):
    before = good.read_bytes()
    assert cause in refusal(capsys, "good.npz", "--reference", "good.npz", "--out", out)
    assert good.read_bytes() == before


def test_a_changed_byte_is_found(good):
    raw = bytearray(save_npz(good, noise(100, 8, 8, 3)).read_bytes())
    raw[len(raw) // 2] ^= 1
    good.write_bytes(raw)
    with pytest.raises(UserError, match="CRC"):
        whole(Archive(good))


class Corners:
    """Features that can be worked out by hand, with all three of Inception's outputs."""

    device, distance_name, pooled_width, spatial_width = torch.device("cpu"), "FID", 3, 2

    def __call__(self, images):
        pixels = torch.tensor(images).float()
        return Features(pixels[:, 0, 0], pixels[:, -1, -1, :2], pixels[:, 0, -1] / 50)


def metrics(samples, reference):
    (samples,), reference = open_inputs([samples], reference)
    network = Corners()
    return compare(summarise(samples, network), summarise_reference(reference, network), network)


def test_stored_statistics_replace_those_of_the_references_images_only(good):
    images = np.load(good)["arr_0"]
    pooled, spatial = images[:, 0, 0], images[:, -1, -1, :2]
    first = {"mu": pooled.mean(0) + 1, "sigma": np.cov(pooled, rowvar=False)}
    second = {"mu_s": spatial.mean(0) + 2, "sigma_s": np.cov(spatial, rowvar=False)}
    plain = metrics(good, good)
    assert plain == pytest.approx(
        {"FID": 0, "sFID": 0, "IS": plain["IS"], "precision": 1, "recall": 1}, abs=1e-8
    )

    full = save_npz("full.npz", images, **first, **second)
    assert metrics(good, full) == pytest.approx(plain | {"FID": 3, "sFID": 8})
    assert metrics(full, good) == plain
    assert metrics(good, save_npz("bare.npz", **first)) == pytest.approx({"FID": 3, "IS": plain["IS"]})


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"mu": np.zeros(3)}, "but not sigma"),
        ({"mu": np.zeros(4), "sigma": np.eye(4)}, r"float64 \[4\], not floats \[3\]"),
        ({"mu": np.full(3, np.nan), "sigma": np.eye(3)}, "not finite"),
    ],
)
def test_bad_statistics_are_refused(good, arrays, cause):
    with pytest.raises(UserError, match=cause):
        metrics(good, save_npz("bad.npz", **arrays))


def test_a_large_reference_folder_gives_all_to_statistics_and_a_fixed_draw_to_precision(good, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_REFERENCE_FOLDER_POINTS", 20)
    images = noise(100, 8, 8, 3)
    images[:, 0, 0, 0] = np.arange(100)
    _, folder = open_inputs([good], save_images("many", images))
    first, again = (summarise_reference(folder, Corners()) for _ in range(2))
    drawn = first.manifold.points[:, 0]
    assert first.pooled.mean[0] == pytest.approx(49.5)
    assert len(drawn.unique()) == len(drawn) == 20
    assert drawn.min() < 20 < 80 < drawn.max()
    assert torch.equal(first.manifold.points, again.manifold.points)
