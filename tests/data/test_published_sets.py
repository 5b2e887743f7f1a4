"""CIFAR and Tiny-ImageNet in their published layouts, and the test splits."""

import pickle
import struct

import numpy as np
import pytest
from PIL import Image

from moediff.data.config import DataConfig
from moediff.data.images import samples_to_bytes
from moediff.data.source import ModelInput, open_test_source
from moediff.errors import UserError
from tests.support.images import opened, random_image, read_all
from tests.support.pixel import save_idx

CIFAR = (3, 32, 32)
PIXELS = np.random.default_rng(0).integers(256, size=(12, 3072), dtype=np.uint8)
WNIDS = ["n01443537", "n01629819", "n09428293"]


def held_back(kind, path, shape):
    return open_test_source(DataConfig(kind=kind, path=str(path)), ModelInput(shape))


def python_2_pickle(value):
    """Opcode by opcode, as in the published files, whose strings Python 3 cannot write."""

    def spelled(value):
        if isinstance(value, dict):
            return b"}(" + b"".join(spelled(part) for pair in value.items() for part in pair) + b"u"
        if isinstance(value, list | tuple):
            return b"(" + b"".join(map(spelled, value)) + (b"l" if isinstance(value, list) else b"t")
        if isinstance(value, np.ndarray):
            dtype = (
                b"cnumpy\ndtype\n"
                + spelled(("u1", 0, 1))
                + b"R"
                + spelled((3, "|", None, None, None, -1, -1, 0))
                + b"b"
            )
            empty = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n" + spelled((0,)) + b"U\x01btR"
            return (
                empty + b"(K\x01" + spelled(value.shape) + dtype + b"\x89" + spelled(value.tobytes()) + b"tb"
            )
        if isinstance(value, str | bytes):
            return (
                b"T" + struct.pack("<i", len(value)) + (value.encode() if isinstance(value, str) else value)
            )
        return b"N" if value is None else b"J" + struct.pack("<i", value)

    return b"\x80\x02" + spelled(value) + b"."


def save_cifar10(root, dumps=python_2_pickle):
    (folder := root / "cifar-10-batches-py").mkdir()
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        batch = {"data": PIXELS[2 * number : 2 * number + 2], "labels": [number, 0], "batch_label": name}
        (folder / name).write_bytes(dumps(batch))
    (folder / "batches.meta").write_bytes(dumps({"label_names": list("abcdefghij")}))
    return folder


def as_stored(values):
    return samples_to_bytes(values).transpose(0, 3, 1, 2).reshape(len(values), -1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_cifar10(tmp_path, protocol):
    folder = save_cifar10(
        tmp_path, (lambda value: pickle.dumps(value, protocol)) if protocol else python_2_pickle
    )
    assert np.array_equal(
        pickle.loads((folder / "test_batch").read_bytes(), encoding="latin1")["data"], PIXELS[10:]
    )
    source = opened("cifar10", tmp_path, CIFAR)
    values, labels = read_all(source)
    assert np.array_equal(as_stored(values), PIXELS[:10])
    assert labels.tolist() == [0, 0, 1, 0, 2, 0, 3, 0, 4, 0]
    assert (source.num_classes, source.class_names[2]) == (10, "c")
    assert np.array_equal(read_all(source, mirrored=True)[0], values[..., ::-1])
    assert opened("cifar10", folder, CIFAR).fingerprint == source.fingerprint
    assert np.array_equal(as_stored(read_all(held_back("cifar10", folder, CIFAR))[0]), PIXELS[10:])


def test_cifar100_has_its_fine_labels(tmp_path):
    (folder := tmp_path / "cifar-100-python").mkdir()
    for name, rows, labels in (("train", PIXELS[:2], [99, 3]), ("test", PIXELS[2:3], [7])):
        (folder / name).write_bytes(
            python_2_pickle({"data": rows, "fine_labels": labels, "coarse_labels": [0] * len(rows)})
        )
    (folder / "meta").write_bytes(python_2_pickle({"fine_label_names": list(map(str, range(100)))}))
    values, labels = read_all(opened("cifar100", tmp_path, (1, 16, 16)))
    assert (values.shape, labels.tolist()) == ((2, 1, 16, 16), [99, 3])
    assert read_all(held_back("cifar100", tmp_path, CIFAR))[1].tolist() == [7]


def test_a_pickle_cannot_run_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (save_cifar10(tmp_path) / "data_batch_2").write_bytes(pickle.dumps({"data": Toucher()}))
    with pytest.raises(UserError, match=r"data_batch_2 holds a pickled _?io\.open"):
        opened("cifar10", tmp_path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no file data_batch_3"),
        (b"", "cut short or damaged"),
        (python_2_pickle({"data": PIXELS[:2], "labels": [0, 1]})[:5000], "cut short or damaged"),
        (pickle.dumps([1]), "cut short or damaged"),
        (pickle.dumps({"data": PIXELS[:2], "labels": [0, 10]}), "numbers from 0 to 9"),
        (pickle.dumps({"data": PIXELS[:2], "labels": [0]}), "3072 bytes for each"),
        (pickle.dumps({"data": PIXELS[:2].view(np.int8), "labels": [0, 1]}), "3072 bytes for each"),
        (pickle.dumps({"data": PIXELS[:1].astype(object), "labels": [0]}), "3072 bytes for each"),
    ],
    ids=range(8),
)
def test_damaged_cifar(tmp_path, content, message):
    path = save_cifar10(tmp_path) / "data_batch_3"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        opened("cifar10", tmp_path)


def save_tiny_imagenet(root, encoding="utf-8", newline="\n"):
    root = root / "tiny-imagenet-200"
    for label, wnid in enumerate(WNIDS):
        (root / f"train/{wnid}/images").mkdir(parents=True)
        (root / f"train/{wnid}/{wnid}_boxes.txt").touch()
        for number in 2, 10:
            image = random_image(10 * label + number, (16, 16))
            image.convert("L" if label == 1 else "RGB").save(
                root / f"train/{wnid}/images/{wnid}_{number}.JPEG"
            )
    (root / "val/images").mkdir(parents=True)
    for number in 0, 2, 10:
        random_image(number, (16, 16)).save(root / f"val/images/val_{number}.JPEG")
    lines = [
        f"val_{number}.JPEG\t{WNIDS[label]}\t0\t32\t44\t62\n" for number, label in ((0, 2), (2, 0), (10, 1))
    ]
    (root / "val/val_annotations.txt").write_text("".join(lines), encoding=encoding, newline=newline)
    return root


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_tiny_imagenet(tmp_path, encoding, newline):
    root = save_tiny_imagenet(tmp_path, encoding, newline)
    source = opened("tiny_imagenet", tmp_path)
    values, labels = read_all(source)
    assert (source.class_names, labels.tolist()) == (WNIDS, [0, 0, 1, 1, 2, 2])
    grey = Image.open(root / f"train/{WNIDS[1]}/images/{WNIDS[1]}_10.JPEG")
    assert np.array_equal(samples_to_bytes(values)[2], grey.convert("RGB"))

    values, labels = read_all(held_back("tiny_imagenet", root, (3, 16, 16)))
    assert labels.tolist() == [2, 1, 0]
    assert np.array_equal(samples_to_bytes(values)[1], Image.open(root / "val/images/val_10.JPEG"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (WNIDS[0], "n0", "line 2, is 'val_2.JPEG"),
        ("val_10", "val_2", "line 3"),
        ("val_10", "val_11", "line 3"),
        (f"val_0.JPEG\t{WNIDS[2]}\t0\t32\t44\t62", "", "no line for val_0.JPEG"),
    ],
)
def test_annotations_that_do_not_fit_are_refused(tmp_path, old, new, message):
    path = save_tiny_imagenet(tmp_path) / "val/val_annotations.txt"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        held_back("tiny_imagenet", tmp_path, (3, 16, 16))


def test_no_image_stands_in_for_an_unreadable_test_image(tmp_path):
    (save_tiny_imagenet(tmp_path) / "val/images/val_2.JPEG").write_bytes(b"")
    with pytest.raises(UserError, match=r"val_2\.JPEG: it is empty"):
        read_all(held_back("tiny_imagenet", tmp_path, (3, 16, 16)))


@pytest.mark.parametrize(
    ("train", "test"), [("train", "t10k"), ("emnist-digits-train", "emnist-digits-test")]
)
def test_idx_has_a_test_split(tmp_path, train, test):
    save_idx(tmp_path, train, np.zeros((3, 4, 4)), np.array([0, 1, 2]))
    with pytest.raises(UserError, match="has no file named"):
        held_back("idx", tmp_path, (1, 4, 4))
    save_idx(tmp_path, test, np.zeros((2, 4, 4)), np.array([2, 1]))
    for path in tmp_path, tmp_path / f"{train}-images-idx3-ubyte.gz":
        assert read_all(held_back("idx", path, (1, 4, 4)))[1].tolist() == [2, 1]
    with pytest.raises(UserError, match="Give the training set"):
        held_back("idx", tmp_path / f"{test}-images-idx3-ubyte.gz", (1, 4, 4))
