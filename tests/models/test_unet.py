import numpy as np
import pytest
import torch
from diffusers import UNet2DModel

from moediff.config.section import validate
from moediff.errors import UserError
from moediff.families.unet.config import UNetConfig
from moediff.families.unet.family import UNetFamily
from moediff.models.dropout import SeededDropout
from moediff.models.unet import PixelUNet
from moediff.tools.probe.features import decoder_blocks
from tests.support.pixel import PLAIN_UNET, new_model, pixel_recipe
from tests.support.plain import filled

X, T = torch.randn(4, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([0.1, 0.2, 0.5, 0.9])
SEEDS = torch.tensor([5, 6, 7, 2**31 - 1], dtype=torch.int32)


@pytest.mark.parametrize(
    ("preset", "label_size", "count", "blocks"),
    [("ddpm", 0, 35_746_307, 12), ("ddpmpp", 0, 56_524_291, 15), ("ddpmpp", 9, 56_524_291 + 1152, 15)],
)
def test_presets_have_the_published_sizes(preset, label_size, count, blocks):
    with torch.device("meta"):
        model = PixelUNet(**UNetConfig(preset=preset).architecture() | {"label_size": label_size})
    assert model.num_parameters() == count
    assert model.conv_norm_out.num_groups == 8
    widths = [width for _, width in decoder_blocks(model)]
    assert (len(widths), widths[5:7]) == (blocks, [256, 256])


def test_any_diffusers_unet_becomes_one_that_computes_the_same():
    reference = UNet2DModel(
        8, 1, 2, center_input_sample=True, block_out_channels=(4, 8), layers_per_block=1, norm_num_groups=2,
        down_block_types=("AttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "AttnUpBlock2D"),
        attention_head_dim=2, downsample_padding=0, norm_eps=0.1, resnet_time_scale_shift="scale_shift",
        dropout=0.5,
    ).eval()  # fmt: skip
    ours = UNetFamily.of(reference).as_pixel_unet().build().eval()
    ours.load_state_dict(reference.state_dict(), assign=True)
    assert torch.equal(ours(X, T).sample, reference(X, T).sample)
    # diffusers would round a float.
    assert torch.equal(ours(X, 0.5).sample, reference(X, torch.tensor(0.5)).sample)


def test_diffusers_own_class_cannot_load_our_files(tmp_path):
    model = new_model(pixel_recipe("unused", *PLAIN_UNET, "model.output_norm_groups=1")).eval()
    model.save_pretrained(tmp_path)
    assert torch.equal(
        PixelUNet.from_pretrained(tmp_path, low_cpu_mem_usage=False)(X, T).sample, model(X, T).sample
    )
    with pytest.raises(ValueError, match="block_out_channels"):
        UNet2DModel.from_pretrained(tmp_path, low_cpu_mem_usage=False)


def test_initial_weights_are_pytorchs_and_depend_on_the_seed_and_name():
    network = pixel_recipe("unused", "model.widths=[6, 48]", "augment_probability=0.5").network
    read = network.initial_weights(seed=1)
    torch.manual_seed(0)
    ours, theirs = (
        filled(network.build(), read).state_dict(),
        PixelUNet.from_config(network.architecture).state_dict(),
    )
    for name, values in ours.items():
        if "norm" in name:
            assert torch.equal(values, theirs[name])
        elif values.numel() >= 40:  # Both are uniform, so their largest values show their bounds.
            bound = theirs[name].abs().max().item()
            assert (values.min().item(), values.max().item()) == pytest.approx((-bound, bound), rel=0.3), name
    name, twin = "mid_block.resnets.0.conv1.weight", "mid_block.resnets.1.conv1.weight"
    assert torch.equal(read(name, 7, 90), ours[name].flatten()[7:90])
    assert not torch.equal(ours[name], ours[twin])
    assert not torch.equal(network.initial_weights(seed=2)(name, 7, 90), read(name, 7, 90))


def test_masks_are_independent_between_samples_layers_and_elements():
    masks = []
    for name in ("one", "other"):
        dropout = SeededDropout(0.13, name)
        dropout.seeds = torch.from_numpy(np.random.default_rng(0).integers(2**31, size=16, dtype=np.int32))
        masks.append(dropout(torch.ones(16, 8, 50, 50)).flatten(1))
    masks = torch.cat(masks)
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.87])
    np.testing.assert_allclose((masks == 0).float().mean(1), 0.13, atol=0.01)
    np.testing.assert_allclose(torch.cat([masks, masks.roll(1, 1)]).corrcoef(), np.eye(64), atol=0.035)


def test_dropout_follows_each_samples_seed():
    model = new_model(pixel_recipe("unused")).train()
    dropped, plain = model(X, T, dropout_seeds=SEEDS).sample, model(X, T).sample
    torch.testing.assert_close(model(X[2:], T[2:], dropout_seeds=SEEDS[2:]).sample, dropped[2:])
    for other in plain, model(X, T, dropout_seeds=SEEDS.roll(1)).sample:
        assert ((other - dropped).flatten(1).norm(dim=1) > 0.1).all()
    torch.testing.assert_close(model.eval()(X, T, dropout_seeds=SEEDS).sample, plain)


def test_recomputation_repeats_the_masks_of_its_own_pass():
    def gradients(recomputes):
        model, calls = new_model(pixel_recipe("unused")).train(), []
        if recomputes:
            model.enable_gradient_checkpointing()
        model.down_blocks[0].resnets[0].conv1.register_forward_hook(lambda *_: calls.append(1))
        sum(
            model(X, T, dropout_seeds=seeds).sample.square().sum() for seeds in (SEEDS, SEEDS // 2)
        ).backward()
        assert len(calls) == (4 if recomputes else 2)
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_no_label_means_zeros_and_a_label_needs_its_projection():
    model = new_model(pixel_recipe("unused", "augment_probability=0.5"))
    assert torch.equal(model(X, T).sample, model(X, T, torch.zeros(4, 9)).sample)
    with pytest.raises(UserError, match="cannot take its label"):
        new_model(pixel_recipe("unused"))(X, T, torch.zeros(4, 9))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"input_size": 28}, r"input_size \(28\) cannot be halved"),
        ({"input_size": 24}, "attention_sizes has 16, but the levels have 24, 12, 6 or 3"),
        ({"widths": [128, 48]}, r"norm_groups \(32\) must divide the width 48"),
        ({"output_norm_groups": 3}, r"output_norm_groups \(3\) must divide"),
        ({"head_dim": 48}, r"head_dim \(48\) must divide the width 256"),
        ({"preset": "dit_s"}, "'ddpm' or 'ddpmpp'"),
    ],
)
def test_shapes_that_cannot_work_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        validate(UNetConfig, values)
