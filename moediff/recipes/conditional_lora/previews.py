"""Validation images: each prediction under its conditions."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moediff.data.files.caption_files import caption_beside
from moediff.data.grids import sheet
from moediff.data.stream import Batch, collate
from moediff.diffusion.objective import Condition
from moediff.engine.recipe_outputs import Preview
from moediff.errors import UserError, either
from moediff.files import user_path
from moediff.inference.conditional.adapter_setup import AdapterSetup, ConditionedModel
from moediff.inference.conditional.condition_files import ConditionFiles
from moediff.inference.conditional.generation import as_bytes, conditioned_images
from moediff.inference.generation import ImageMaker
from moediff.recipes.conditional_lora.config import ConditionalLoraConfig
from moediff.recipes.training_data.data import TrainingData


class Previews:
    """Uses the same images, prompts and noise every time. Files are read at the start, to fail early."""

    def __init__(
        self, config: ConditionalLoraConfig, setup: AdapterSetup, data: TrainingData, held_out: np.ndarray
    ) -> None:
        self.config, self.setup, self.data = config, setup, data
        self.images: dict[str, Tensor]
        self.prompts: list[str] | list[int]
        self.batch: Batch | None = None
        if config.preview.path is None:
            self._take_samples(held_out)
        else:
            self._read_folders(config.preview.path)

    def draw(self, maker: ImageMaker, conditioned: ConditionedModel) -> Preview:
        images = {name: values.to(maker.device) for name, values in self.images.items()}
        features = {name: conditioned.encode(name, values) for name, values in images.items()}
        if self.batch is None:
            condition: Condition = maker.conditioning.encode(self.prompts, maker.shape, maker.device)
        else:
            batch = {key: values.to(maker.device) for key, values in self.batch.items()}
            condition = self.data.condition(batch)
            first = {key: values[0].numpy() for key, values in self.batch.items()}
            maker = replace(maker, shape=self.data.sample_shape(first))
        noises = maker.noises(self.config.seed, range(len(self.prompts)))

        rows = [self._shown(name, images[name], features[name]) for name in images]
        columns = list(
            zip(*rows, conditioned_images(maker, conditioned, condition, features, noises), strict=True)
        )
        captions = map(self._caption, self.prompts)
        return Preview(
            sheet(columns), [(text, sheet([one])) for text, one in zip(captions, columns, strict=True)]
        )

    def _take_samples(self, held_out: np.ndarray) -> None:
        data, count = self.data, self.config.preview.count
        # `pick_held_out` gives samples of one shape.
        indices = (held_out if len(held_out) else data.pick_held_out(min(count, len(data))))[:count].tolist()
        indices = indices or [0]
        self.batch = collate([data.read(index, None, 0) for index in indices])
        self.images = dict.fromkeys(self.setup.encoders, self.batch["data"])
        if data.captions:
            self.prompts = [data.caption(index) for index in indices]
        else:
            self.prompts = self.batch["label"].tolist() if "label" in self.batch else [0] * len(indices)
        self.origin = f"{len(indices)} held-out samples"
        if not len(held_out):
            self.origin = (
                f"{len(indices)} training samples; validation.samples or preview.path gives unseen ones"
            )

    def _read_folders(self, path: str | dict[str, str]) -> None:
        names = list(self.setup.encoders)
        paths = dict.fromkeys(names, path) if isinstance(path, str) else path
        if paths.keys() != set(names):
            raise UserError(f"preview.path must be one folder, or have one for each of {', '.join(names)}.")
        folders = {name: ConditionFiles(user_path(paths[name]), self.setup) for name in names}
        if len(sizes := sorted(set(map(len, folders.values())))) > 1:
            raise UserError(
                f"The folders of preview.path are paired by position, but hold {either(sizes)} images. "
                "Give them equally many."
            )
        numbers = range(min(self.config.preview.count, sizes[0]))
        self.images = {name: torch.stack([*map(folders[name].read, numbers)]) for name in names}
        self.origin = f"{len(numbers)} images of {', '.join(dict.fromkeys(paths.values()))}"
        if classes := self.setup.network.num_classes:
            self.prompts = [number % classes for number in numbers]
        else:
            fixed, files = self.config.data.prompt, folders[next(iter(paths))].files
            self.prompts = [caption_beside(files[number]) if fixed is None else fixed for number in numbers]

    def _shown(self, name: str, images: Tensor, features: Tensor) -> np.ndarray:
        encoder = self.setup.encoders[name]
        if self.config.preview.encoded and not encoder.width and not self.setup.holds_encoder(name):
            return as_bytes(features, encoder)
        return as_bytes(images)

    def _caption(self, prompt: str | int) -> str:
        if isinstance(prompt, str):
            return prompt
        names = self.data.class_names or []
        return names[prompt] if prompt < len(names) else f"class {prompt}"
