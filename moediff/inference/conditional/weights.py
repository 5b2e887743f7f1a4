"""Loading an adapter's tensors from a run or a LoRAdapter folder, or initialising them."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from moediff.adapters.conditional.model import AdaptedModel, initial_tensor, owner_of
from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.convert.downloading import model_folder
from moediff.convert.upstream.loradapter import LAYERS_FILE, adapter_folders, read_adapter
from moediff.errors import UserError, either
from moediff.families.base.stored import WeightsName
from moediff.inference.conditional.adapter_setup import AdapterSetup
from moediff.inference.conditional.config_check import check_encoder, require_fit
from moediff.models.extra_losses import PREFIX as EXTRA_LOSSES


class Source(NamedTuple):
    origin: Path
    read: Callable[[], dict[str, Tensor]]  # Under the names that `owner_of` gives.
    encoder: Mapping[str, Any] | None = None  # Its section in a run's config. LoRAdapter folders have none.


def stored_adapters(checkpoint: Checkpoint, weights: WeightsName) -> dict[str, Source]:
    """Trained adapters are among a checkpoint's weights, and frozen ones among its constants."""
    sections = checkpoint.run.config["adapters"]
    keys: dict[str, dict[str, str]] = {}
    for group in ("constants", "weights", *(["ema"] if weights == "ema" else [])):
        for key in checkpoint.tensors:
            if not key.startswith(f"{group}/"):
                continue
            owner = owner_of(key.removeprefix(f"{group}/"))
            if owner and owner[0] in sections:
                keys.setdefault(owner[0], {})[owner[1]] = key
            elif group != "constants" and not key.startswith(f"{group}/{EXTRA_LOSSES}"):
                raise UserError(f"{checkpoint.folder} holds {key}, which belongs to none of its adapters.")

    def read(adapter: str) -> dict[str, Tensor]:
        return {name: checkpoint.read_whole(key) for name, key in keys[adapter].items()}

    return {name: Source(checkpoint.folder, partial(read, name), sections[name]["encoder"]) for name in keys}


def adapters_at(location: str) -> dict[str, Source]:
    """The adapters in a run, a checkpoint or a LoRAdapter folder."""
    path = model_folder(location, "*-checkpoint.pt", "*/*-checkpoint.pt").resolve()
    if folders := adapter_folders(path):
        return {name: Source(folder, partial(read_adapter, folder)) for name, folder in folders.items()}
    try:
        folder = find_checkpoint(path)
    except UserError as error:
        raise UserError(f"{error}\nA LoRAdapter folder would have NAME/{LAYERS_FILE} in it.") from None
    checkpoint = Checkpoint(folder)
    if not checkpoint.run.config.get("adapters"):
        raise UserError(f"{folder} holds no conditional adapters. A base model belongs in base.path.")
    return stored_adapters(checkpoint, checkpoint.run.config["sample"]["weights"])


def find_source(setup: AdapterSetup, name: str, shared: str | None, required: bool) -> Source | None:
    """An adapter's own `init_from` wins over the `shared` one, which need not hold all of them."""
    adapter = setup.adapters[name]
    location, wanted = adapter.init_from or shared, adapter.init_name or name
    if location is None:
        if required or adapter.init_name:
            raise UserError(
                f"The adapter {name} has nothing to load. Give adapters.{name}.init_from, "
                f"or train a new one with adapters.{name}.optimize=true."
            )
        return None
    found = adapters_at(location)
    # A shared folder that holds none of the adapters is a mistake too.
    is_of_use = any((each.init_name or key) in found for key, each in setup.adapters.items())
    if wanted not in found and (required or adapter.init_from or adapter.init_name or not is_of_use):
        raise UserError(
            f"{location} has no adapter called {wanted}. Set adapters.{name}.init_name to {either(found)}."
        )
    return found.get(wanted)


def adapter_tensors(
    setup: AdapterSetup, model: AdaptedModel, name: str, source: Source | None, seed: int
) -> dict[str, Tensor]:
    """All the tensors of the adapter `name`, under their names in `model`."""
    state = model.state_dict()
    names = {owner[1]: full for full in state if (owner := owner_of(full)) and owner[0] == name}
    shapes = {own: tuple(state[full].shape) for own, full in names.items()}
    known: Mapping[str, Tensor] = setup.encoders[name].state_dict(prefix="encoder.")
    if source is not None:
        found = source.read()
        require_fit(name, setup.adapters[name], model.base, shapes, found, source.origin)
        if source.encoder:
            check_encoder(name, setup.adapters[name], source.encoder, source.origin)
        known = {**known, **found}
    return {
        full: known[own] if own in known else initial_tensor(full, shapes[own], seed)
        for own, full in names.items()
    }
