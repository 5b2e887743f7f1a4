"""Recipes, data sets, optimizers and schedules as users would write them, and ways to run them."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import moediff
from examples.own_recipe.flow import Flow
from examples.own_recipe.pixel_transformer import PixelTransformer
from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from tests.support.runs import run_recipe

EXAMPLE = Path(__file__).parents[2] / "examples/own_recipe/flow.yaml"
SMALL = [
    *("settings.width=6", "train.steps=3", "train.global_batch_size=8", "train.micro_batch_size=2"),
    *("optimizer.name=sgd", "optimizer.lr=0.1", "optimizer.schedule=constant", "optimizer.max_grad_norm=0"),
    *("ema.decay=0.5", "ema.warmup=false", "log.every=1", "log.preview_every=0"),
]


def own_config(run, name, *overrides):
    """`name` is that of a recipe here."""
    settings = [f"output_dir={run}", f"recipe={__name__}.{name}", *SMALL, *overrides]
    return load_recipe_config(str(EXAMPLE), settings, print)


def train_own(cluster, run, name, *overrides):
    with cluster.together():
        recipe = make_recipe(own_config(run, name, *overrides), is_main=cluster.is_main)
    run_recipe(recipe, cluster)


def own_recipe(name, *overrides):
    return job_of(make_recipe(own_config("unused", name, *overrides)))


def initial_state(job):
    return job.network._parts[1]


def whole_model(recipe):
    """A fresh copy of the user's model, with the run's initial weights."""
    model = recipe.recipe.model()
    assert not model.load_state_dict(initial_state(recipe), strict=False).unexpected_keys
    return model.train()


def train_by_hand(recipe, make_optimizer=None, factor=lambda step: 1):
    """The user's own loop, on the run's batches. Returns what `assert_same_updates` takes."""
    config, model = recipe.config, whole_model(recipe)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    before, average = ({name: weight.detach().clone() for name, weight in weights.items()} for _ in range(2))
    groups = [{"params": [each], "lr": 0.1 * getattr(each, "lr_scale", 1)} for each in weights.values()]
    optimizer = make_optimizer(weights) if make_optimizer else torch.optim.SGD(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    stream, size = ExampleStream(recipe.examples, config.seed), config.train.global_batch_size
    for step in range(1, config.train.steps + 1):
        optimizer.zero_grad()
        outputs = recipe.recipe.losses(model, stream.batch(range((step - 1) * size, step * size)))
        sum(loss for name, loss in outputs.items() if not name.startswith("metric/")).backward()
        optimizer.step()
        scheduler.step()
        if step % config.ema.every == 0 or step == config.train.steps:
            average = {name: (average[name] + weight.detach()) / 2 for name, weight in weights.items()}
    return before, {name: weight.detach() for name, weight in weights.items()}, average


class Points:
    """Each read is augmented, from all three global generators."""

    def __init__(self, count: int = 20):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        jitter = torch.rand(1).item(), np.random.rand(), random.random()
        return {"x": [index / self.count, *jitter], "index": index}


class Oddities(nn.Module):
    """A scalar parameter, a tied one, marked ones, a frozen one, norms and buffers."""

    def __init__(self, width, dropout):
        super().__init__()
        self.first, self.second, self.again = nn.Linear(4, width), *(nn.Linear(width, width) for _ in "12")
        self.again.weight = self.second.weight
        self.norm, self.dropout = nn.RMSNorm(width), nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.frozen = nn.Linear(width, 3).requires_grad_(False)
        self.register_buffer("offset", torch.rand(3))
        self.first.bias.lr_scale, self.again.bias.no_weight_decay = 3.0, True

    def forward(self, x):
        hidden = self.again(self.dropout(self.second(self.first(x).tanh())).tanh())
        return self.frozen(self.norm(hidden)) * self.gain + self.offset


class Plain(moediff.Recipe):
    class Settings:
        width: int
        dropout: float = 0.0
        frozen_shift: float = 0.0

    def model(self):
        model = Oddities(self.settings.width, self.settings.dropout)
        model.frozen.bias += self.settings.frozen_shift
        return model

    def dataset(self):
        return Points()

    def losses(self, model, batch):
        output = model(batch["x"])
        return {
            "fit": (output - batch["x"][:, 1:]).square().mean(),
            "small": output.abs().mean() / 10,
            "detached_loss": output.detach().mean(),
            "metric/large": 100 * output.square().mean(),
            "metric/index": batch["index"].numpy(),
            "metric/updates": self.step,
        }

    def preview(self, model):
        return {caption: Image.new("RGB", (4, 4)) for caption in ("a/b <i>x</i> *é*", "")}


class Reusing(Plain):
    def losses(self, model, batch):
        batch["uses"] = batch.get("uses", 0) + 1
        return super().losses(model, batch) | {"metric/uses": batch["uses"]}


class Named(Plain):
    dataset = moediff.Recipe.dataset


class Untrainable(Plain):
    def losses(self, model, batch):
        return {"fit": model(batch["x"]).mean().item(), "metric/mean": model(batch["x"]).mean()}


class Fickle(Plain):
    def losses(self, model, batch):
        return {f"fit{torch.distributed.get_rank()}": model(batch["x"]).mean()}


class Heads(nn.ModuleList):
    def forward(self, x, route):
        for index in route:
            x = self[index](x)
        return x


class Branching(Plain):
    class Settings:
        width: int
        routes: tuple[tuple[int, ...], ...]  # For each rank.

    def model(self):
        return Heads([nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, self.settings.width)])

    def losses(self, model, batch):
        return model(batch["x"], self.settings.routes[torch.distributed.get_rank()]).square().mean()


class Boxing(nn.PReLU):
    @dataclass
    class Box:
        sample: torch.Tensor

    def forward(self, x):
        return self.Box(super().forward(x))


class Boxed(Plain):
    def model(self):
        return nn.Sequential(Boxing(), nn.Identity())


class Unlucky(Plain):
    """Its second batch is not finite, and it asks for a stop during its second update."""

    calls = 0

    def model(self):
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))

    def losses(self, model, batch):
        self.calls += 1
        if self.step == 1 and self.calls == 3 and torch.distributed.get_rank() == 0:
            Path(job_of(self).config.output_dir, "STOP").touch()
        return model(batch["x"] * (torch.inf if self.calls == 2 else 1)).square().mean()


class Tokens(Flow):
    def model(self):
        return PixelTransformer(2, self.settings.width, heads=3)

    def losses(self, model, batch):
        noisy = batch["image"].lerp(batch["noise"], batch["time"])
        prediction = model(torch.stack([noisy, batch["time"].expand_as(noisy)], dim=2))
        return {"mse": (prediction - batch["noise"]).square().mean()}


class CausalAttention(nn.Module):
    """Four query heads share two of keys and values. Its output stays split."""

    group = None

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(1, 8 * 3, bias=False)

    def configure_sequence_parallel(self, group):
        self.group = group

    def own(self, values):
        return self.group.split(values) if self.group else values

    def forward(self, pixels):
        heads = self.qkv(self.own(pixels)[..., None]).unflatten(2, (8, 3)).transpose(1, 2)
        attention = self.group.attention if self.group else nn.functional.scaled_dot_product_attention
        mask = torch.ones(64, 64, dtype=torch.bool).tril()
        return attention(*heads.split([4, 2, 2], dim=1), attn_mask=mask, enable_gqa=True).sum((1, 3))


class OwnTokens(Flow):
    def model(self):
        return CausalAttention()

    def losses(self, model, batch):
        return {"mse": (model(batch["image"]) - model.own(batch["noise"])).square().mean() / 10}


class Encoder(Flow):
    def model(self):
        return nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True))

    def losses(self, model, batch):
        return {"mse": (model(batch["image"].view(-1, 8, 8)).flatten(1) - batch["noise"]).square().mean()}


class Unet(Flow):
    """It calls its up blocks by keyword."""

    def model(self):
        from diffusers import UNet2DConditionModel

        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
        return UNet2DConditionModel(8, 1, 1, cross_attention_dim=8, attention_head_dim=2, **blocks, **sizes)

    def losses(self, model, batch):
        x = batch["image"].view(-1, 1, 8, 8)
        return {
            "mse": (model(x, 99 * batch["time"][:, 0], batch["noise"].view(-1, 8, 8)).sample - x)
            .square()
            .mean()
        }


class Experts(Flow):
    def model(self):
        sizes = {"input_size": 8, "in_channels": 1, "hidden_size": 8, "num_heads": 2, "depth": 2}
        dit = moediff.build_model("diffmoe_b_e8", **sizes, moe={"num_experts": 2})
        for weight in dit.parameters():
            nn.init.normal_(weight, std=0.2)
        return dit

    def losses(self, model, batch):
        output = model(batch["image"].view(-1, 1, 8, 8), batch["time"][:, 0], batch["label"].argmax(1))
        return {"mse": (output.sample[:, 0].flatten(1) - batch["noise"]).square().mean(), **output.losses}


class Pretrained(Flow):
    """PixArt from a pipeline. Like many of diffusers' models, it calls some blocks by keyword."""

    class Settings:
        width: int
        lora: bool = False

    def model(self):
        model = self.component("transformer")
        model.pos_embed.proj.bias.requires_grad_(False)
        if not self.settings.lora:
            return model
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))

    def losses(self, model, batch):
        x = batch["image"].view(-1, 1, 8, 8).expand(-1, 4, -1, -1)
        caption = batch["noise"][:, None, : model.config.caption_channels]
        return {"mse": (model(x, caption, batch["time"][:, 0]).sample[:, :4] - x).square().mean()}


class Counting(torch.optim.Optimizer):
    """Element by element, with a Python number in each parameter's state and in each group."""

    def __init__(self, params, lr, weight_decay=0.0, keep=0.5):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "keep": keep})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                state["product"] = state.get("product", 1.0) * group["keep"]
                state.setdefault("sum", torch.zeros_like(weight)).add_(weight.grad)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(state["sum"], alpha=group["lr"] * (1 + state["product"]) / group["calls"])


class Forgetful(Counting):
    """It counts where no checkpoint looks."""

    calls = 0

    def step(self):
        self.param_groups[0]["calls"], self.calls = self.calls, self.calls + 1
        super().step()


class Listed:
    def __call__(self, step):
        return [1, 0.5][step]


class Halving:
    def __init__(self, every):
        self.every = every

    def __call__(self, step):
        return 0.5 ** (step // self.every)
