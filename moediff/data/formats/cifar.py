"""`data.kind=cifar10` and `cifar100` (Krizhevsky), in the "python version". No code in its pickles is run."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moediff.data.config import DataConfig
from moediff.data.files.unreadable import check_file_size
from moediff.data.listed_source import ArraySource
from moediff.data.source import ModelInput, Source, existing_path
from moediff.errors import UserError, explain_os_errors, summary

IMAGE = (3, 32, 32)


class Layout(NamedTuple):
    folder: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    labels: str
    meta: str
    names: str


LAYOUTS = {
    "cifar10": Layout(
        "cifar-10-batches-py",
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        ("test_batch",),
        "labels",
        "batches.meta",
        "label_names",
    ),
    "cifar100": Layout("cifar-100-python", ("train",), ("test",), "fine_labels", "meta", "fine_label_names"),
}


class CifarSource(ArraySource):
    def __init__(self, config: DataConfig, model: ModelInput, is_test: bool = False) -> None:
        super().__init__(config, model, *_read_split(config.kind, existing_path(config), is_test))

    @classmethod
    def test_split(cls, config: DataConfig, model: ModelInput) -> Source:
        return cls(config, model, is_test=True)


def _read_split(kind: str, path: Path, is_test: bool) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The images, labels and class names. `path` is the unpacked archive's folder, or its parent."""
    layout = LAYOUTS[kind]
    folder = path / layout.folder if (path / layout.folder).is_dir() else path
    files = [folder / name for name in (layout.test if is_test else layout.train)]
    if missing := [file.name for file in (*files, folder / layout.meta) if not file.is_file()]:
        raise UserError(
            f"{folder} has no file {missing[0]}. For data.kind={kind}, unpack the whole python version of "
            f"the data, and give its folder {layout.folder} as data.path."
        )
    names = _read_pickle(folder / layout.meta).get(layout.names)
    if not (isinstance(names, list) and names):
        raise UserError(f"{folder / layout.meta} has no list named {layout.names}. Download it again.")
    images, labels = zip(*(_read_batch(file, layout.labels, len(names)) for file in files), strict=True)
    return np.concatenate(images).transpose(0, 2, 3, 1), np.concatenate(labels), list(map(_text, names))


def _read_batch(path: Path, key: str, classes: int) -> tuple[np.ndarray, np.ndarray]:
    content = _read_pickle(path)
    data, labels = content.get("data"), content.get(key)
    if not (isinstance(labels, list) and labels and all(n in range(classes) for n in labels)):
        raise UserError(f"{path} should hold a list named {key}, of numbers from 0 to {classes - 1}.")
    images = data.as_bytes() if isinstance(data, _Recorded) else None
    if images is None or images.shape != (len(labels), np.prod(IMAGE)):
        raise UserError(
            f"{path} should hold an array named data, of 3072 bytes for each of its {len(labels):,} labels."
        )
    return images.reshape(-1, *IMAGE), np.array(labels, dtype=np.int64)


def _read_pickle(path: Path) -> dict[str, Any]:
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        check_file_size(path, path.stat().st_size)
        try:
            return {_text(key): value for key, value in _Unpickler(file, encoding="bytes").load().items()}
        except UserError as error:
            raise UserError(f"{path} {error}") from None
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(
                f"{path} is cut short or damaged ({summary(error)}). Download it again."
            ) from None


class _Recorded:
    """Stands in for NumPy's arrays and dtypes while unpickling, as those trust the file's raw memory."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def as_bytes(self) -> np.ndarray | None:
        """The recorded array if its type is uint8, and otherwise None."""
        match self.state, self.arguments:
            case (_, tuple(shape), _Recorded(arguments=(code, *_)), is_fortran, content), _:
                order: Any = "F" if is_fortran else "C"
            case _, (content, _Recorded(arguments=(code, *_)), tuple(shape), order):  # Protocol 5
                pass
            case _:
                return None
        try:
            return (
                np.frombuffer(content, np.uint8).reshape(shape, order=order) if _text(code) == "u1" else None
            )
        except (TypeError, ValueError):
            return None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # Python 3's way to write bytes for Python 2.
            return lambda text, _: text.encode("latin1")
        raise UserError(
            f"holds a pickled {module}.{name}, which no CIFAR file does, and loading that could run code. "
            "Download the data again."
        )


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
