"""Opening the paths that a user gives as sets of images of one size."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from moediff.errors import UserError, explain_os_errors
from moediff.tools.evaluation.archive import IMAGES, Archive
from moediff.tools.evaluation.image_folder import Folder, subfolders
from moediff.tools.evaluation.neighbours import NEIGHBOURS

logger = logging.getLogger(__name__)

Images = Archive | Folder

SAMPLES_FILE = "samples.npz"
SWEEP_MEMBER = "step-*-guidance-*"
MAX_SIDE = 4096


def open_inputs(sample_paths: Sequence[Path], reference_path: Path) -> tuple[list[Images], Images]:
    """The sets of samples, with one for each folder of a sweep, and the reference."""
    with explain_os_errors("read the samples or the reference"):
        paths = dict.fromkeys(found for path in sample_paths for found in _find_sets(path))
        reference_path = _find_one_set(reference_path, "--reference")
    sets, reference = [_open(path) for path in paths], _open(reference_path, may_be_statistics=True)
    _settle_shapes(sets, reference)
    return sets, reference


def open_reference(path: Path, shape: tuple[int, int, int]) -> Images:
    """The reference for samples of `shape` [H, W, C] that are yet to be made."""
    with explain_os_errors(f"read {path}"):
        reference = _open(_find_one_set(path, "It"), may_be_statistics=True)
    _fit_reference(reference, shape, f"The run makes images of {shape[1]}×{shape[0]}")
    return reference


def _find_one_set(path: Path, subject: str) -> Path:
    first, *others = _find_sets(path)
    if others:
        raise UserError(f"{subject} must be one set of images. Name one, such as {first}.")
    return first


def _find_sets(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"There is no {path}. Give an npz file or a folder.")
    if not path.is_dir():
        return [path]
    if (path / SAMPLES_FILE).is_file():
        return [path / SAMPLES_FILE]

    inner = sorted(subfolders(path), key=_numbers_by_value)
    finished = [folder for folder in inner if (folder / SAMPLES_FILE).is_file()]
    unfinished = [folder for folder in inner if folder.match(SWEEP_MEMBER) and folder not in finished]
    if finished:
        for folder in unfinished:
            logger.warning(f"{folder} is left out: it has no {SAMPLES_FILE} yet.")
        return [folder / SAMPLES_FILE for folder in finished]
    if unfinished:
        raise UserError(f"{unfinished[0]} has no {SAMPLES_FILE} yet. Repeat `moediff sample` to finish it.")
    # A run's previews must not be scored as samples.
    if (path / "config.yaml").is_file() and path / "checkpoints" in inner:
        raise UserError(
            f"{path} is a run. Draw samples from it with `moediff sample`, and give their folder."
        )
    if path / "images" in inner:
        logger.warning(f"{path} has no {SAMPLES_FILE}, so sampling may be unfinished. Its images are used.")
    return [path]


def _numbers_by_value(path: Path) -> list[str | float]:
    """A sort key that puts guidance 2 before guidance 10."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _open(path: Path, may_be_statistics: bool = False) -> Images:
    images = Folder(path) if path.is_dir() else Archive(path)
    if isinstance(images, Archive) and images.shape is None:
        if may_be_statistics and "mu" in images.names:
            return images
        raise UserError(
            f"{path} has no {IMAGES}, but {', '.join(images.names[:5]) or 'nothing else either'}.\n"
            "Save the images with numpy.savez(file, images)."
        )
    if len(images) <= NEIGHBOURS:
        raise UserError(f"Scoring takes at least {NEIGHBOURS + 1} images, and {path} has {len(images)}.")
    return images


def _settle_shapes(sets: list[Images], reference: Images) -> None:
    """Set each folder's crop size, and refuse to compare images of different resolutions."""
    for samples in sets:
        if samples.shape is None and isinstance(reference, Archive):
            samples.shape = reference.shape
        if samples.shape is None:
            raise UserError(
                f"The images in {samples.path} differ in size, so there is no size to compare at.\n"
                "Give samples of one size, or an npz of images as the reference."
            )
        if samples.shape != sets[0].shape:
            raise UserError(f"{_describe(sets[0])}, but {_describe(samples)}. Score them in two commands.")

    assert sets[0].shape is not None
    _fit_reference(reference, sets[0].shape, _describe(sets[0]), sets)


def _fit_reference(
    reference: Images, shape: tuple[int, int, int], samples: str, sets: Sequence[Images] = ()
) -> None:
    """`samples` describes the images of `shape`, for error messages."""
    height, width, _ = shape
    if max(height, width) > MAX_SIDE:
        raise UserError(f"{samples}. The limit is {MAX_SIDE} pixels a side.")
    if isinstance(reference, Folder):
        reference.shape = shape
    if height != width and any(isinstance(images, Folder) for images in [*sets, reference]):
        raise UserError(f"{samples}, but folders are cropped to squares. Give npz files only.")
    if reference.shape is not None and reference.shape[:2] != (height, width):
        raise UserError(
            f"{samples}, but {_describe(reference)}.\n"
            "Give a reference of the samples' size, or a folder of images, which is cropped to it."
        )


def _describe(images: Images) -> str:
    assert images.shape is not None
    height, width, channels = images.shape
    return f"{images.path} has {'grey' if channels == 1 else 'RGB'} images of {width}×{height}"
