"""The reference is a plain function of a state dict in DDAE's layout, which shares no code with moediff."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import moediff
from moediff.cli.main import main
from moediff.inference.loading import open_model
from moediff.tools.probe.features import Encoder
from tests.support.pixel import TINY_PIXEL

STEM, GROUPS, HEAD_WIDTH = 8, 2, 4
NETWORKS = {"conv": ((8, 12, 12), 2, False), "resnet": ((16, 12), 1, True)}  # Widths, blocks, augmentation


class Reference:
    """Makes up each tensor when it first needs it."""

    def __init__(self, resampling, seed):
        self.resampling, self.state, self.generator = resampling, {}, torch.Generator().manual_seed(seed)

    def tensor(self, key, *shape):
        return self.state.setdefault(
            key, torch.randn(shape, generator=self.generator) / math.prod(shape[1:]) ** 0.5
        )

    def linear(self, key, x, width):
        return F.linear(
            x, self.tensor(f"{key}.weight", width, x.shape[-1]), self.tensor(f"{key}.bias", width)
        )

    def conv(self, key, x, width, size=3, stride=1):
        weight = self.tensor(f"{key}.weight", width, x.shape[1], size, size)
        return F.conv2d(x, weight, self.tensor(f"{key}.bias", width), stride, size // 2)

    def norm(self, key, x, groups=GROUPS):
        return F.group_norm(
            x, groups, *(self.tensor(f"{key}.{kind}", x.shape[1]) for kind in ("weight", "bias")), 1e-5
        )

    def residual(self, key, x, width, resample=lambda x: x):
        h = self.conv(f"{key}.conv1", resample(F.silu(self.norm(f"{key}.norm1", x))), width)
        h = h + self.linear(f"{key}.time_emb.1", F.silu(self.time), width)[:, :, None, None]
        h = self.conv(f"{key}.conv2.1", F.silu(self.norm(f"{key}.norm2", h)), width)
        return h + (resample(x) if x.shape[1] == width else self.conv(f"{key}.shortcut", x, width, size=1))

    def attention(self, key, x):
        width = x.shape[1]
        rows = self.linear(f"{key}.projection", self.norm(f"{key}.norm", x).flatten(2).mT, 3 * width)
        q, k, v = rows.unflatten(-1, (-1, 3, HEAD_WIDTH)).unbind(-2)
        weights = (torch.einsum("bihd,bjhd->bhij", q, k) / HEAD_WIDTH**0.5).softmax(-1)
        mixed = torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)
        return x + self.linear(f"{key}.output", mixed, width).mT.reshape(x.shape)

    def block(self, key, x, width):
        x = self.residual(f"{key}.res", x, width)
        return self.attention(f"{key}.attn", x) if x.shape[-1] == 4 else x

    def __call__(self, x, t, label):
        """The output, and that of each decoder block."""
        (widths, blocks, is_augmented), by_conv = NETWORKS[self.resampling], self.resampling == "conv"
        angles = t[:, None] * 10_000 ** -(torch.arange(STEM // 2) / (STEM // 2 - 1))
        time = torch.cat([angles.sin(), angles.cos()], dim=1)
        if is_augmented:
            time = time + label @ self.tensor("time_emb.aug_emb.weight", STEM, 9).T
        self.time = self.linear(
            "time_emb.lin2", F.silu(self.linear("time_emb.lin1", time, 4 * STEM)), 4 * STEM
        )

        skips, place = [self.conv("image_proj", x, STEM)], itertools.count()
        for level, width in enumerate(widths):
            for _ in range(blocks):
                skips.append(self.block(f"down.{next(place)}", skips[-1], width))
            if level < len(widths) - 1 and by_conv:
                skips.append(self.conv(f"down.{next(place)}.conv", skips[-1], width, stride=2))
            elif level < len(widths) - 1:
                skips.append(
                    self.residual(f"down.{next(place)}.op", skips[-1], width, lambda x: F.avg_pool2d(x, 2))
                )
        x = self.attention("middle.attn", self.residual("middle.res1", skips[-1], widths[-1]))
        x, place, decoded = self.residual("middle.res2", x, widths[-1]), itertools.count(), []
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(blocks + 1):
                decoded.append(
                    x := self.block(f"up.{next(place)}", torch.cat([x, skips.pop()], dim=1), width)
                )
            if level and by_conv:
                x = self.conv(f"up.{next(place)}.conv", doubled(x), width)
            elif level:
                x = self.residual(f"up.{next(place)}.op", x, width, doubled)
        return self.conv("final", F.silu(self.norm("norm", x, groups=8)), 3), decoded


def doubled(x):
    return x.repeat_interleave(2, -1).repeat_interleave(2, -2)


GENERATOR = torch.Generator().manual_seed(0)
X, LABEL, T = (
    torch.randn(2, 3, 8, 8, generator=GENERATOR),
    torch.randn(2, 9, generator=GENERATOR),
    torch.tensor([0.011, -1.3]),
)


def upstream_file(folder, resampling, change=lambda content: None):
    live, average = Reference(resampling, seed=1), Reference(resampling, seed=2)
    live(X, T, LABEL), average(X, T, LABEL)

    def under(prefix, network):
        return {f"{prefix}.nn_model.{key}": values for key, values in network.state.items()}

    counters = {"initted": torch.tensor([True]), "step": torch.tensor([196])}
    ema = counters | under("online_model", live) | under("ema_model", average)
    content = {"MODEL": under("module", live), "EMA": ema, "opt": {"state": {}, "param_groups": []}}
    change(content)
    torch.save(content, folder / "model_1.pth")
    return live, average


def run_import(folder, resampling, *overrides):
    widths, blocks, is_augmented = NETWORKS[resampling]
    model = {"in_channels": 3, "stem_width": STEM, "widths": list(widths), "blocks_per_level": blocks}
    model |= {"resampling": resampling, "head_dim": HEAD_WIDTH, "output_norm_groups": 8}
    settings = [
        *(f"model.{key}={value}" for key, value in model.items()),
        f"augment_probability={0.12 * is_augmented}",
    ]
    file, out = str(folder / "model_1.pth"), str(folder / "run")
    return main(["import", file, "--config", str(TINY_PIXEL), *settings, *overrides, "--out", out])


@pytest.mark.parametrize(("resampling", "kind"), [("conv", "ddpm"), ("resnet", "edm")])
def test_an_import_computes_what_ddae_does(tmp_path, resampling, kind):
    references = upstream_file(tmp_path, resampling)
    assert run_import(tmp_path, resampling, f"objective.kind={kind}") == 0
    for weights, reference in zip(("live", "ema"), references, strict=True):
        got = moediff.load_model(tmp_path / "run", weights)(X, T, LABEL if kind == "edm" else None).sample
        torch.testing.assert_close(got, reference(X, T, LABEL)[0], rtol=0, atol=3e-5)

    stored = open_model(tmp_path / "run")
    assert stored.step == 196
    # The probe's taps: t = 11 of 1000, and the 4th σ from the end of 18.
    encoder = Encoder(stored.load(), stored.usage.objective, [11 if kind == "ddpm" else 4], [1, 2, 4])
    if kind == "ddpm":
        alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000))[:11].prod()
        x, t = alpha_bar.sqrt() * X + (1 - alpha_bar).sqrt() * X.flip(0), torch.full((2,), 0.011)
    else:
        sigma = torch.tensor(0.0599473)
        x, t = (X + sigma * X.flip(0)) / (sigma**2 + 0.25).sqrt(), sigma.log().expand(2) / 4
    decoded = references[1](x, t, 0 * LABEL)[1]
    torch.testing.assert_close(
        encoder(X, X.flip(0)), [decoded[block].mean((2, 3)) for block in (0, 1, 3)], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda content: content.pop("EMA"), [], "holds no network under EMA"),
        (lambda content: content["EMA"].update(step=-1), [], "should be a whole number"),
        (lambda content: content["MODEL"].pop("module.nn_model.final.bias"), [], "Missing: final.bias."),
        (lambda content: content.update(hook=print), [], "could run code"),
        (lambda _: None, ["augment_probability=0"], "Extra: time_emb.aug_emb.weight."),
    ],
)
def test_files_that_do_not_fit_are_refused(tmp_path, capsys, change, overrides, message):
    upstream_file(tmp_path, "resnet", change)
    assert run_import(tmp_path, "resnet", *overrides) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
