"""An extra loss and denoising recipes, as users would write them."""

import torch
import torch.nn.functional as F
from torch import nn

import moediff


class Reconstruction(moediff.ExtraLoss):
    """A projector must recover the clean sample's mean from the hidden states."""

    class Settings:
        width: int = 5

    def __init__(self, hidden_size, settings):
        super().__init__(hidden_size, settings)
        self.projector = nn.Sequential(nn.Linear(hidden_size, settings.width), nn.Linear(settings.width, 1))

    def forward(self, hidden_states, batch):
        guess = self.projector(sum(hidden_states).tanh().mean(1))
        return F.mse_loss(guess[:, 0], batch["clean"].mean((1, 2, 3)))


class Absolute(moediff.DenoisingRecipe):
    """Our DiT, data and objective, with one more term."""

    class Settings:
        weight: float = 0.5

    def losses(self, model, batch):
        clean = self.clean_samples(batch)
        output = self.predict(
            model, *self.objective.model_inputs(clean, batch["noise"], batch["time"]), batch
        )
        errors = self.objective.errors(output.sample, clean, batch["noise"], batch["time"])
        size = self.settings.weight * output.sample.abs().mean()
        return {"mse": errors["mse"].mean(), "size": size, **output.losses}


class Tied(nn.Module):
    def __init__(self, labels):
        super().__init__()
        self.labels, self.frozen = nn.Embedding(labels, 64), nn.Linear(64, 64).requires_grad_(False)
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.second.weight = self.first.weight

    def forward(self, x, t, labels):
        hidden = self.frozen(x.flatten(1)) + self.labels(labels) + t[:, None] / 1000
        return self.second(torch.tanh(self.first(hidden))).view_as(x)


class OwnModel(moediff.DenoisingRecipe):
    """Our data and objective, with a model that has tied and frozen weights."""

    sample_shape = (1, 8, 8)

    def __init__(self):
        self._data = self._pipeline = torch.rand(1)  # Neither these names nor this draw may disturb moediff.

    def model(self):
        return Tied(self.num_classes + 1)
