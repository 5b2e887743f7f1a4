"""`moediff import`. The recipe of its `--config` says what kind of file to expect."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from moediff.errors import UserError, either
from moediff.models.presets import PRESETS
from moediff.output_folders import require_empty
from moediff.recipes.registry import recipe_name

# Each of these modules has an `import_checkpoint` with the signature below.
IMPORTERS = {"pretrain": "dit", "pixart": "pixart", "pixel": "ddae", "conditional_lora": "loradapter"}


def import_checkpoint(
    file: Path, name: str, overrides: Sequence[str], out: Path, trust_code: bool = False
) -> list[str]:
    """Write the run folder `out`, and return lines that describe it. `name` is a YAML file or a preset."""
    require_empty(out)
    recipe = "pretrain" if name in PRESETS else recipe_name(name, overrides)
    if recipe not in IMPORTERS:
        raise UserError(f"{name} has the recipe {recipe}. An import needs a config for {either(IMPORTERS)}.")
    importer = import_module(f"moediff.tools.importing.{IMPORTERS[recipe]}")
    return importer.import_checkpoint(file, name, overrides, out, trust_code)
