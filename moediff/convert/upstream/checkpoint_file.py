"""Reading upstream's `torch.save` files without running any code that they name."""

import argparse
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moediff.errors import UserError, explain_os_errors, summary

# DiffMoE hands OmegaConf's list of betas to its optimizer, whose saved state then holds the whole config.
# Nothing here needs these objects, so each is loaded as an `_Unread` placeholder.
UNREAD_CLASSES = (
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.nodes.AnyNode",
    "builtins.dict",
    "builtins.int",
    "builtins.list",
    "collections.defaultdict",
    "typing.Any",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
)
# Added by DistributedDataParallel and torch.compile.
WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


class _Unread:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class UpstreamCheckpoint(NamedTuple):
    origin: str  # Where the file comes from, in words for the user.
    objectives: tuple[str, ...]  # The kinds of objective that its trainer supports.
    step: int
    states: dict[str, dict[str, Any]]  # The live weights, then any EMA, under the file's own names.

    def describe_weights(self) -> str:
        sets = "live and EMA" if len(self.states) > 1 else "one set, which serves as both live and EMA"
        return f"Weights: {sets}, at step {self.step:,}"


def read_upstream_checkpoint(path: Path) -> UpstreamCheckpoint:
    content = load_torch_file(path)
    if not isinstance(content, dict):
        content = {}
    if states := _states(content, "model_state_dict", "ema_model_state_dict"):
        step = content.get("step", 0)
        if not isinstance(step, int) or step < 0:
            raise UserError(f"The step in {path} should be a whole number, but is {step!r}.")
        return UpstreamCheckpoint("a checkpoint of ProMoE's trainer", ("flow",), step, states)

    if states := _states(content, "model", "ema"):
        step = int(path.stem) if re.fullmatch(r"[0-9]+", path.stem) else 0  # Only the file name has the step.
        if str(getattr(content.get("args"), "model", "")).startswith("DiT-"):
            return UpstreamCheckpoint("a checkpoint of DiT's trainer", ("ddpm",), step, states)
        return UpstreamCheckpoint("a checkpoint like DiffMoE's", ("diffmoe_flow", "ddpm"), step, states)

    if any(isinstance(value, Tensor) for value in content.values()):
        states = _states({"the state dict": content}, "the state dict")
        if any(".experts." in str(key) for key in content):
            return UpstreamCheckpoint("a bare state dict", ("flow", "diffmoe_flow", "ddpm"), 0, states)
        return UpstreamCheckpoint("a bare state dict, as DiT's published files are", ("ddpm",), 0, states)

    found = f" Its keys are {', '.join(map(str, list(content)[:8]))}." if content else ""
    raise UserError(
        f"{path} is not a checkpoint of ProMoE, DiffMoE or DiT.{found}\n"
        "Such a file is a state dict, or holds one as model_state_dict, ema_model_state_dict, model or ema."
    )


def read_pixart_checkpoint(path: Path) -> UpstreamCheckpoint:
    content = load_torch_file(path)
    if not isinstance(content, dict):
        content = {}
    states = _states(content, "state_dict", "state_dict_ema") or _states({"the state": content}, "the state")
    if not all("t_block.1.weight" in state for state in states.values()):
        raise UserError(
            f"{path} is not a checkpoint of PixArt's own trainer. Such a file is a state dict with "
            "t_block.1.weight, or holds one as state_dict.\nA diffusers pipeline needs no import: "
            "give its folder as base.path."
        )
    named = re.fullmatch(r"epoch_[0-9]+_step_([0-9]+)", path.stem)  # Only the file name has the step.
    return UpstreamCheckpoint(
        "a checkpoint of PixArt's trainer", ("ddpm",), int(named[1]) if named else 0, states
    )


def _states(content: dict[Any, Any], *names: str) -> dict[str, dict[str, Any]]:
    states = {}
    for name in names:
        if isinstance(state := content.get(name), dict):
            bare = {WRAPPER_PREFIXES.sub("", str(key)): value for key, value in state.items()}
            # Keep the prefixes if removing them would make two keys equal.
            states[name] = bare if len(bare) == len(state) else {str(key): state[key] for key in state}
    return states


def load_torch_file(path: Path) -> Any:
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the checkpoint. Fetch that with `git lfs pull`.")
    # Files from before torch 1.6 are bare pickles, which cannot be memory-mapped.
    is_zip = head.startswith(b"PK")
    if not is_zip and not head.startswith(b"\x80"):
        raise UserError(f"{path} was not written by torch.save. Give upstream's .pt or .pth file.")

    allowed: list[Any] = [argparse.Namespace, *((_Unread, name) for name in UNREAD_CLASSES)]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{path} holds a pickled {refused[1]}, and loading that could run code.\n"
                "If you trust the file, load it yourself and save its state dicts alone."
            ) from None
        # torch's own message for a bad pickle advises loading it without restrictions.
        cause = summary(error.__context__ if isinstance(error.__context__, Exception) else error)
        raise UserError(
            f"{path} is cut short, damaged or not a checkpoint ({cause.split('. ')[0]}).\n"
            "Copy or download it again."
        ) from None
