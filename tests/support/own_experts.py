"""A user's recipe whose model holds bare `moediff.MoELayer`s."""

from diffusers.models.attention import BasicTransformerBlock
from torch import nn
from torch.utils.checkpoint import checkpoint

import moediff
from examples.own_recipe.flow import Flow


class Network(nn.Module):
    """Each row of an image is a token. The first layer's input has no gradient."""

    recomputes = False

    def __init__(self, width, moe):
        super().__init__()
        self.first = moediff.MoELayer(8, width, **moe)
        self.block = BasicTransformerBlock(8, 2, 4)
        self.block.ff = moediff.MoELayer(8, width, **moe)
        self.head = nn.Linear(8, 8)

    def enable_gradient_checkpointing(self):
        self.recomputes = True

    def forward(self, rows, is_null):
        rows = rows + self.first(rows, is_null)
        rows = checkpoint(self.block, rows, use_reentrant=False) if self.recomputes else self.block(rows)
        return self.head(rows)


class SplitTokens(nn.Module):
    group = None

    def __init__(self, width, moe):
        super().__init__()
        self.embed, self.layer = nn.Linear(8, 8), moediff.MoELayer(8, width, **moe)

    def configure_sequence_parallel(self, group):
        self.group = group
        self.layer.configure_sequence_parallel(group)

    def forward(self, rows, is_null):
        if self.group is None:
            return self.layer(self.embed(rows), is_null)
        return self.group.gather(self.layer(self.embed(self.group.split(rows)), is_null))


class Forgetful(SplitTokens):
    def configure_sequence_parallel(self, group):
        self.group = group


class BesideDiT(nn.Module):
    def __init__(self, width, moe):
        super().__init__()
        sizes = {"input_size": 8, "in_channels": 1, "hidden_size": 8, "num_heads": 2, "depth": 2}
        self.dit = moediff.build_model("dit_s", **sizes, learn_sigma=False, moe=moe)
        for weight in self.dit.parameters():
            nn.init.normal_(weight, std=0.2)
        self.layer = moediff.MoELayer(8, width, **moe)

    def forward(self, rows, is_null):
        return self.layer(self.dit(rows[:, None], rows[:, 0, 0], is_null.long()).sample[:, 0])


class BareLayers(Flow):
    class Settings:
        width: int = 6
        network: str = "Network"
        moe: dict = {}  # noqa: RUF012

    def model(self):
        return globals()[self.settings.network](self.settings.width, self.settings.moe)

    def losses(self, model, batch):
        noisy = batch["image"].lerp(batch["noise"], batch["time"]).view(-1, 8, 8)
        prediction = model(noisy, batch["time"][:, 0] < 0.25)
        return {"mse": (prediction.flatten(1) - batch["noise"]).square().mean()}
