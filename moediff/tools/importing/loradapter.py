"""From LoRAdapter's checkpoint folders to a run folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from moediff.checkpoint.writer import Piece
from moediff.config.loading import as_literal, read_yaml, resolve
from moediff.config.section import validate
from moediff.convert.upstream.loradapter import LAYERS_FILE, adapter_folders
from moediff.data.encoders.vae import load_vae
from moediff.errors import UserError
from moediff.inference.conditional.adapter_setup import AdapterSetup
from moediff.inference.conditional.weights import adapter_tensors, find_source
from moediff.recipes.conditional_lora.config import ConditionalLoraConfig
from moediff.recipes.start import start
from moediff.tools.importing.run_folder import write_run


def import_checkpoint(
    file: Path, name: str, overrides: Sequence[str], out: Path, trust_code: bool = False
) -> list[str]:
    """Every adapter of the config that has no `init_from` of its own is loaded from `file`."""
    stored = adapter_folders(file)
    if not stored:
        raise UserError(
            f"{file} is not a LoRAdapter checkpoint. Give the folder that holds NAME/{LAYERS_FILE}."
        )
    written = read_yaml(name)[1] | as_literal({"output_dir": str(out), "init_from": str(file.resolve())})
    found = start(
        validate(ConditionalLoraConfig, resolve(ConditionalLoraConfig, written, overrides)), trust_code
    )
    config, network = found.config, found.network
    vae, vae_config = load_vae(config.vae) if config.vae else (None, None)
    setup = AdapterSetup(config.controls, network, vae)
    model, lines, pieces = setup.build_model(), [], list[Piece]()

    for adapter_name, adapter in setup.adapters.items():
        source = find_source(setup, adapter_name, config.init_from, required=True)
        assert source is not None
        tensors = adapter_tensors(setup, model, adapter_name, source, config.seed)
        pieces += (Piece(f"weights/{key}", value.shape, 0, value.clone()) for key, value in tensors.items())
        lines.append(
            f"Adapter {adapter_name}: {adapter.mode}, rank {adapter.rank}, c_dim {adapter.c_dim}, "
            f"{adapter.mapper} mapper, {sum(map(Tensor.numel, tensors.values())):,} parameters, "
            f"from {source.origin}"
        )
    used = {each.init_name or key for key, each in setup.adapters.items() if not each.init_from}
    lines += (
        f"Left out: {other}, which the config does not load from {file}"
        for other in stored
        if other not in used
    )

    step = int(number[1]) if (number := re.fullmatch(r"checkpoint-([0-9]{1,8})", file.resolve().name)) else 0
    write_run(
        out,
        config.model_copy(update={"vae": vae_config, **dict(setup.controls)}),
        network,
        step,
        pieces,
    )
    return [
        *lines,
        "The files do not record the encoder, lora_scale or cfg, so those are the config's.",
        f"Base: {config.base.path}",
        f"Run: {out}",
    ]
