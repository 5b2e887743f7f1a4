import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import moediff


class Flow(moediff.Recipe):
    class Settings:
        width: int = 256

    def model(self) -> nn.Module:
        width = self.settings.width
        layers = nn.Linear(64 + 1 + 10, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        return nn.Sequential(*layers, nn.Linear(width, 64))

    def dataset(self) -> TensorDataset:
        pixels, labels = load_digits(return_X_y=True)
        return TensorDataset(torch.tensor(pixels) / 8 - 1, torch.eye(10)[labels])

    def prepare(self, item: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        image, label = item
        return {"image": image, "label": label, "noise": torch.randn(64), "time": torch.rand(1)}

    def losses(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        image, noise, time = batch["image"], batch["noise"], batch["time"]
        velocity = model(torch.cat([image.lerp(noise, time), time, batch["label"]], dim=1))
        error = velocity - (noise - image)
        return {"mse": error.square().mean(), "metric/absolute_error": error.abs()}

    def preview(self, model: nn.Module) -> Tensor:
        labels = torch.eye(10, device=self.device).repeat(4, 1)
        x = torch.randn(40, 64, device=self.device)
        for step in range(20):
            x = x - model(torch.cat([x, x.new_full((40, 1), 1 - step / 20), labels], dim=1)) / 20
        return x.view(40, 1, 8, 8)
