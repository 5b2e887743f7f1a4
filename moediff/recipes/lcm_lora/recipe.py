"""LCM-LoRA (Luo et al.): the same model is the student with its adapters on, and the teacher without."""

from typing import Any

from moediff.adapters.lora.layers import adapters_off
from moediff.engine.models import Models
from moediff.families.base.conditioning import Forward
from moediff.recipes.lcm.distillation import DistillationRecipe
from moediff.recipes.lora.recipe import WithAdapters


class LcmLoraRecipe(WithAdapters, DistillationRecipe):
    def teacher(self, models: Models) -> Forward:
        def predict(*arguments: Any, **options: Any) -> Any:
            with adapters_off(models.module), models.evaluating():
                return models.trained(*arguments, **options)

        return predict

    def target(self, models: Models) -> Forward:
        def predict(*arguments: Any, **options: Any) -> Any:
            with models.evaluating():
                return models.trained(*arguments, **options)

        return predict
