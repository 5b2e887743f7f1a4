"""Recognising the training, validation and test splits by their names."""

import re

from moediff.config.loading import as_override
from moediff.data.files.listing import Folder
from moediff.errors import UserError

# The words by which the Hugging Face Hub tells the splits apart.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def split_in(name: str) -> str | None:
    """The split that one of the words in `name` stands for."""
    return next(
        (SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS), None
    )


def refuse_split_folders(folder: Folder) -> None:
    """Reading all subfolders would train on the test images, or take the splits for classes."""
    splits = {SPLIT_WORDS.get(name.lower().rstrip("0123456789")): name for name in folder.subfolders}
    if "train" in splits and (other := splits.get("validation") or splits.get("test")):
        raise UserError(
            f"{folder.path} holds more than one split: {splits['train']} and {other}. "
            f"Choose one, as in {as_override('data.path', folder.path / splits['train'])}."
        )
