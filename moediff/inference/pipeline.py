"""A trained model as a diffusers pipeline. It needs neither DeepSpeed nor a process group."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin
from diffusers.pipelines.pipeline_utils import ImagePipelineOutput
from diffusers.utils import is_accelerate_available

from moediff.checkpoint.manifest import NO_LATENT_STATISTICS
from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.checkpoint.weight_files import fetch_weights
from moediff.config.dotted import code_folders
from moediff.config.section import validate
from moediff.convert.diffusers_folder import index_in, open_component
from moediff.convert.downloading import fetch_model
from moediff.convert.export_notes import PROMPT_PIPELINE, noted_code_folders
from moediff.data.encoders.vae import Vae, load_vae
from moediff.errors import UserError
from moediff.families.base.conditioning import LabelConditioning
from moediff.families.base.stored import StoredModel, Usage
from moediff.files import user_path
from moediff.hub import Repository, open_repository, with_revision
from moediff.inference.callbacks import StepCallback
from moediff.inference.class_names import find_label
from moediff.inference.generation import Denoiser, ImageMaker, with_overrides
from moediff.inference.loading import EXPORT_FORMAT_VERSION, OpenOptions, check_export_version, open_model
from moediff.inference.pipeline_base import PipelineBase, Size
from moediff.inference.prompt_pipeline import MoEDiffPromptPipeline
from moediff.models.dit import DiT


class MoEDiffPipeline(PipelineBase):
    """Class-conditional images from a folder that `moediff export` wrote.

    >>> pipeline = MoEDiffPipeline.from_pretrained("exported").to("cuda")
    >>> pipeline([207, 360], guidance_scale=4, seed=0).images
    """

    _callback_tensor_inputs = ["latents", "class_labels"]  # noqa: RUF012

    def __init__(
        self,
        transformer: DiT,
        vae: ModelMixin | None = None,
        objective: dict[str, Any] | None = None,
        sample: dict[str, Any] | None = None,
        id2label: dict[str, str] | None = None,
        weights: str = "ema",
        step: int = 0,
        format_version: int = EXPORT_FORMAT_VERSION,
        uses_latent_statistics: bool = False,
        code_folders: Sequence[str] | None = None,
    ) -> None:
        """`objective` and `sample` are a run's sections. `weights` and `step` tell the model's origin.

        With `uses_latent_statistics`, it was trained under the VAE's `latents_mean` and `latents_std`.
        `code_folders` are where the user's classes were found, if the model has any.
        """
        super().__init__()
        check_export_version(format_version)
        self.register_modules(transformer=transformer, vae=vae)
        self.register_to_config(
            objective=objective or {},
            sample=sample or {},
            id2label=id2label or {},
            weights=weights,
            step=step,
            format_version=format_version,
            uses_latent_statistics=uses_latent_statistics,
            code_folders=list(code_folders or ()),
        )

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, trust_code: bool = False, **options: Any
    ) -> Any:
        """A folder, or a name on the Hub with `@revision` or `revision=`.

        A model that needs classes from outside moediff imports them only with `trust_code=True`.
        For a model that reads text, the pipeline that this returns takes prompts in place of labels.
        """
        options.setdefault("low_cpu_mem_usage", is_accelerate_available())  # Otherwise diffusers would warn.
        repository = _export_repository(pretrained_model_name_or_path, trust_code, options)
        root = repository.folder
        if index_in(root).get("_class_name") == PROMPT_PIPELINE:
            # Only this repository has the caller's token and cache, so the encoder is fetched at once.
            repository.fetch(*repository.matching("text_encoder/*"), *repository.matching("tokenizer/*"))
            stored = open_model(root, options=OpenOptions(trust_code=trust_code))
            return MoEDiffPromptPipeline.of(stored, **options)
        folder = root / "transformer"
        if "transformer" not in options:
            # This is strict, where diffusers would only warn of tensors that are missing or unknown.
            network, read = open_component(folder, trust_code, root, *noted_code_folders(root))
            if network.own_classes:
                model = StoredModel(str(root), network, read, Usage()).load()
                options["transformer"] = model.to(options.get("dtype") or options.get("torch_dtype"))
        return super().from_pretrained(root, **options)

    def __call__(
        self,
        class_labels: Sequence[int | str] | int | str,
        *,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: tuple[float, float] | None = None,
        guide: "MoEDiffPipeline | None" = None,
        solver: str | None = None,
        seed: int | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> ImagePipelineOutput | tuple[Any]:
        """Generate one image for each label or class name, in one batch. Defaults are the run's settings.

        `height` and `width` count pixels, and each is the model's own by default.

        Guidance applies only at the noise levels from `guidance_interval[0]` to `guidance_interval[1]`, where
        1 is pure noise. `guide` is the pipeline of a weaker model, such as an early checkpoint. With it,
        autoguidance replaces classifier-free guidance, and the default `guidance_scale` is 2.

        With `seed`, image i starts from the same noise as image i of `moediff sample`. Otherwise the noise
        comes from `generator`, or from torch's global one. `output_type` is `"pil"`, `"np"` or `"pt"` for
        floats in [0, 1], [N, H, W, C] or [N, C, H, W], or `"latent"` for the solver's result, undecoded.

        `callback_on_step_end(pipeline, step, timestep, tensors)` is called after each step, with those of
        `latents` and `class_labels` that `callback_on_step_end_tensor_inputs` names. The tensors that it
        returns replace them.
        """
        maker = self._maker_for_call(
            (height, width), num_inference_steps, guidance_scale, guidance_interval, guide, solver
        )
        labels = [
            self._label(each)
            for each in ([class_labels] if isinstance(class_labels, int | str) else class_labels)
        ]
        if not labels:
            raise UserError("class_labels is empty. Give one label for each image.")
        callback = callback_on_step_end, callback_on_step_end_tensor_inputs
        return self._generate(maker, labels, seed, generator, output_type, return_dict, *callback)

    def _own_maker(self, size: Size, overrides: dict[str, Any], guide: Denoiser | None) -> ImageMaker:
        usage = validate(Usage, {"objective": self.config.objective, "sample": self.config.sample})
        model, side = self.transformer.settings, usage.sample.image_size
        statistics = {} if self.config.uses_latent_statistics else NO_LATENT_STATISTICS
        maker = ImageMaker(
            self.transformer,
            LabelConditioning(model.num_classes, has_null=model.null_label is not None),
            model.sample_shape,
            None if self.vae is None else Vae(self.vae, **statistics),
            usage.objective,
            with_overrides(usage.sample, overrides),
            self._execution_device,
            guide=guide,
        )
        return maker.at_size(side, side, model.patch_size).at_size(*size, model.patch_size)

    def _class_names(self) -> list[str]:
        names = {int(number): name for number, name in self.config.id2label.items()}
        return [names.get(number, str(number)) for number in range(max(names) + 1)] if names else []

    def _label(self, label: Any) -> int:
        if isinstance(label, str):
            return find_label(label, self._class_names(), self.transformer.settings.num_classes)
        if not 0 <= operator.index(label) < (rows := self.transformer.label_embedding.num_embeddings):
            raise UserError(f"There is no label {label}: they run from 0 to {rows - 1}.")
        return operator.index(label)


def _export_repository(source: Any, trust_code: bool, options: dict[str, Any]) -> Repository:
    """diffusers' own download would look for moediff's code in the repository."""
    if not user_path(source).exists():  # As in diffusers, a folder has no use for a revision.
        source = with_revision(source, options.pop("revision", None))
    access = {key: options[key] for key in ("token", "cache_dir", "local_files_only") if key in options}
    repository = open_repository(source, **access)
    fetch_model(repository, *["*.py"] * trust_code)
    if not repository.fetch(INDEX_FILE):
        raise UserError(f"{source} has no {INDEX_FILE}. Give a folder that `moediff export` wrote.")
    if "vae" not in options and repository.fetch("vae/config.json"):
        fetch_weights(repository, "vae")
    return repository


def pipeline_of(stored: StoredModel, is_for_saving: bool = False) -> MoEDiffPipeline:
    """A pipeline that `is_for_saving` cannot sample, because its model's weights stay on disk."""
    usage = stored.usage
    vae = load_vae(usage.vae)[0] if usage.vae else None
    return MoEDiffPipeline(
        stored.stand_in() if is_for_saving else stored.load(),
        vae.module_for_export() if vae else None,
        objective=usage.objective.model_dump(mode="json"),
        sample=usage.sample.model_dump(mode="json"),
        id2label={str(label): name for label, name in enumerate(stored.class_names or [])},
        weights=stored.weights,
        step=stored.step,
        uses_latent_statistics=bool(vae and vae.has_statistics),
        code_folders=code_folders() if stored.network.own_classes else (),
    )
