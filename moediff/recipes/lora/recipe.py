"""LoRA: the base stays frozen, and checkpoints hold only its adapters, and any new label table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from moediff.adapters.lora.layers import add_adapters
from moediff.adapters.lora.targets import find_targets
from moediff.adapters.lora.weights import initial_weights
from moediff.checkpoint.reader import RangeReader
from moediff.convert.lora.writing import fits_peft, write_peft
from moediff.engine.job import OWN_CHECKPOINT, TrainingJob
from moediff.errors import UserError
from moediff.families.base.label_tables import label_tables, relabelled, stored_labels
from moediff.families.base.stored import WeightsName
from moediff.inference.adapter_export import trained_adapter
from moediff.recipes.from_base import FromBaseRecipe
from moediff.recipes.inheriting import Sections
from moediff.recipes.lora.starting_adapter import StartingAdapter
from moediff.recipes.start import Start


class WithAdapters(FromBaseRecipe):
    """Makes a recipe train the adapters of the `lora` section instead of the model.

    Put it first among the recipe's base classes.
    """

    starting_adapter: StartingAdapter | None
    tables: Sequence[str] = ()  # The label tables, if they are trained too.

    def set_up(self, start: Start, notes: Sequence[str]) -> None:
        config, self.starting_adapter = start.config, None
        if config.init_from:
            self.starting_adapter = StartingAdapter(config, start.network, start.stored)
            start = replace(start, config=config.model_copy(update={"lora": self.starting_adapter.settings}))
        super().set_up(start, notes)
        self.targets = find_targets(self.network.build(), self.config.lora.targets)

    def make_job(self) -> TrainingJob:
        # peft reads and switches its layers' parameters, so they cannot be flattened.
        job = replace(super().make_job(), saves_buffers=False, flattens_blocks=False)
        is_adapter = fits_peft(self.targets, self.config.lora) and not self.tables
        return replace(job, write_snapshot=_write_adapter) if is_adapter else job

    def describe(self) -> list[str]:
        lora = self.config.lora
        parameters = sum(each.numel() for each in self.build_model().parameters() if each.requires_grad)
        return [
            *super().describe(),
            f"{'DoRA' if lora.dora else 'LoRA'}: rank {lora.rank}, scale {lora.scale:.3g}, "
            f"on {len(self.targets)} weights, {parameters:,} parameters",
            *([f"It began as the adapter {self.config.init_from}"] if self.config.init_from else []),
        ]

    def defines_run(self, key: str) -> bool:
        return key.startswith("lora.") or super().defines_run(key)

    def build_model(self) -> nn.Module:
        model = add_adapters(self.network.build(), self.targets, self.config.lora, self.tables)
        return self.extra_losses.attached_to(model, model)

    def initial_weights(self) -> RangeReader:
        fresh = initial_weights(super().initial_weights(), self.targets, self.config.lora, self.config.seed)
        return self.starting_adapter.weights(fresh, self.targets) if self.starting_adapter else fresh


def _write_adapter(checkpoint: Path, weights: WeightsName, folder: Path) -> None:
    write_peft(trained_adapter(checkpoint, weights, OWN_CHECKPOINT), folder)


class LoraRecipe(WithAdapters):
    cure_for_classes = "To train a label table for the data's classes, set lora.new_classes=true."

    @classmethod
    def changed_defaults(cls, config: Any) -> Sections:
        """As in the published recipe, there is no variance loss, and sampling uses the live weights."""
        return {"objective": {"variance_loss": False}, "sample": {"weights": "live"}}

    def fitted_to_data(self, start: Start) -> Start:
        """With `lora.new_classes`, the network gets the data's classes in place of the base's."""
        lora, count = start.config.lora, self.data.source.num_classes
        has_more = 0 < start.network.num_classes < count
        if not (has_more if lora.new_classes is None else lora.new_classes):
            return super().fitted_to_data(start)
        try:
            self.tables = label_tables(start.network)
        except UserError as error:
            raise UserError(f"lora.new_classes: {error}") from error
        network = start.network.with_arguments(num_classes=count)
        self.data.use_network(network)
        config = start.config.model_copy(update={"lora": lora.model_copy(update={"new_classes": True})})
        return replace(start, config=config, network=network)

    def describe(self) -> list[str]:
        if not self.tables:
            return super().describe()
        kept = sum(label is not None for label in self._labels_in_base())
        line = f"The label table is trained too. {kept:,} of its {self.num_classes:,} classes are the base's."
        return [*super().describe(), line]

    def initial_weights(self) -> RangeReader:
        read = super().initial_weights()
        tables = {name: relabelled(self.base, name, self._labels_in_base()).flatten() for name in self.tables}
        return lambda name, start, stop: (
            tables[name][start:stop] if name in tables else read(name, start, stop)
        )

    def _labels_in_base(self) -> list[int | None]:
        return stored_labels(self.base, self.data.class_names, self.num_classes)
