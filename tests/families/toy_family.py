"""A whole family in one file, as a user would write it."""

import torch
from torch import nn

import moediff


class Denoiser(nn.Module):
    def __init__(self, width, num_classes):
        super().__init__()
        self.labels = nn.Embedding(num_classes + 1, width)  # The last one is the null label.
        self.up, self.down = nn.Linear(64 + 1, width), nn.Linear(width, 64)

    def forward(self, x, t, labels):
        hidden = self.up(torch.cat([x.flatten(1), t[:, None] / 1000], dim=1)) + self.labels(labels)
        return self.down(hidden.tanh()).view_as(x)


class Toy(moediff.Family):
    sample_shape = (1, 8, 8)

    class Settings:
        width: int = 16
        num_classes: int = 1

    def model(self):
        return Denoiser(self.settings.width, self.settings.num_classes)
