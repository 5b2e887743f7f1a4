import math
import subprocess
import sys

import pytest
import torch

from moediff import build_model
from moediff.errors import UserError
from moediff.models.dit import DiT
from moediff.models.dit_weights import InitialWeights
from moediff.models.presets import PRESETS
from moediff.moe.layer import MoELayer
from tests.support.upstream import load_case

SMALL = {"input_size": 8, "hidden_size": 32, "num_heads": 2, "depth": 2}
FAMILIES = ["dit_s", "tcdit_l_e8", "ecdit_l_e8", "diffmoe_b_e8", "promoe_s", "promoe_ec_l"]

# Total and active parameters of the published models.
COUNTS = {
    "dit_b": (130_512_416, 130_512_416),
    "dit_l": (458_102_816, 458_102_816),
    "dit_xl": (675_129_632, 675_129_632),
    "tcdit_l_e8": (1_163_274_272, 458_201_120),
    "ecdit_l_e8": (1_163_274_272, 458_201_120),
    "diffmoe_b_e8": (332_471_888, 134_129_744),
    "diffmoe_l_e8": (1_175_967_872, 470_894_720),
    "diffmoe_xl_e8": (1_734_997_392, 693_983_376),
    "promoe_s": (75_543_584, 32_993_312),
    "promoe_b": (300_607_520, 130_572_320),
    "promoe_l": (1_062_684_704, 458_262_560),
    "promoe_xl": (1_567_733_792, 675_339_296),
    "promoe_ec_l": (1_062_684_704, 458_262_560),
}


def count(module):
    return sum(weight.numel() for weight in module.parameters()) if module else 0


def random_model(preset, **overrides):
    torch.manual_seed(0)
    model = build_model(preset, **SMALL, **overrides)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    return model


def inputs(*labels):
    return torch.randn(len(labels), 4, 8, 8), torch.rand(len(labels)) * 1000, torch.tensor(labels)


@pytest.mark.parametrize("preset", COUNTS)
def test_parameter_counts(preset):
    with torch.device("meta"):
        model = build_model(preset)
    layers = [module for module in model.modules() if isinstance(module, MoELayer)]
    idle = sum(
        count(layer.experts) - count(layer.experts) // layer.experts.count + count(layer.unconditional)
        for layer in layers
    )
    assert (count(model), count(model) - idle) == COUNTS[preset]
    assert set(PRESETS) == {*COUNTS, "dit_s"}


def test_position_table_equals_upstream():
    _, tensors = load_case("dit")
    torch.testing.assert_close(
        build_model("dit_s", **SMALL | {"hidden_size": 16}).position_table, tensors["weights/pos_embed"]
    )


@pytest.mark.parametrize("classes", [1, 10, 1500])
def test_only_the_null_label_trains_the_unconditional_expert(classes):
    model = random_model("promoe_s", num_classes=classes)
    for label in {min(1000, classes - 1), classes}:
        model.zero_grad()
        model(*inputs(label)).sample.sum().backward()
        assert model.blocks[1].mlp.unconditional.up_weight.grad.any() == (label == classes)


@pytest.mark.parametrize("preset", FAMILIES)
@pytest.mark.parametrize("training", [True, False])
def test_options_combine_at_batch_one(preset, training):
    options = {"use_swiglu": True, "mlp_ratio": 1.1, "head_dim": 6, "qk_norm": True, "learn_sigma": False}
    moe = (
        None if preset == "dit_s" else {"interleave": False, "shared_expert": True, "expert_init_std": 0.006}
    )
    model = random_model(preset, **options, moe=moe).train(training)

    output = model(*inputs(3)).sample
    output.square().sum().backward()

    assert output.shape == (1, 4, 8, 8)
    assert all(weight.grad.any() for name, weight in model.named_parameters() if ".experts." in name)


@pytest.mark.parametrize("preset", FAMILIES)
def test_weights_may_be_bfloat16(preset):
    model, batch = random_model(preset).bfloat16(), inputs(3, 1000)
    output = model(*batch).sample
    want = model.float()(*batch).sample
    assert (output - want).norm() < 0.03 * want.norm()


def test_mistaken_inputs_are_named():
    with pytest.raises(UserError, match="no null label"):
        random_model("dit_s", class_dropout_prob=0)(*inputs(1000))
    for shape in (3, 8, 8), (4, 8, 7), (4, 0, 8), (8, 8):
        with pytest.raises(
            UserError, match=r"shape \(4, 8, 8\), or with other sides that are multiples of 2"
        ):
            random_model("dit_s")(torch.zeros(1, *shape), *inputs(0)[1:])
    with pytest.raises(UserError, match="Did you mean depth"):
        build_model("dit_s", dept=2)


@pytest.mark.parametrize(
    ("preset", "router_std"),
    [("tcdit_l_e8", 1 / math.sqrt(3 * 256)), ("diffmoe_b_e8", 0.006), ("promoe_s", 0.02)],
)
def test_initial_weights_have_the_published_spread(preset, router_std):
    torch.manual_seed(0)
    model = build_model(preset, hidden_size=256, num_heads=4, depth=2, qk_norm=True, use_swiglu=True)
    state = model.state_dict()
    expert_width = 512 if preset == "promoe_s" else 1024
    spreads = {
        "patch_embedding.weight": math.sqrt(2 / (256 + 16)),
        "timestep_embedding.up.weight": 0.02,
        "label_embedding.weight": 0.02,
        "blocks.0.attention.qkv.weight": math.sqrt(2 / (256 + 768)),
        "blocks.0.mlp.up.weight": math.sqrt(2 / (256 + 1024)),
        "blocks.1.mlp.experts.up_weight": math.sqrt(2 / (256 + expert_width)),
        "blocks.1.mlp.router.weight": router_std,
    }
    assert {name: state[name].std().item() for name in spreads} == pytest.approx(spreads, rel=0.05)
    assert len(state["blocks.0.mlp.up.weight"]) == (1024 if preset == "promoe_s" else 2048)
    assert state["blocks.0.attention.q_norm.weight"].eq(1).all()
    assert not any(state[name].any() for name in state if "modulation" in name or name.startswith("head"))
    assert not any(state[name].any() for name in state if name.endswith("bias"))


def test_initial_weights_depend_on_seed_name_and_expert_alone():
    def values(seed=0, name="blocks.1.mlp.experts.up_weight", start=0, stop=4096, **overrides):
        with torch.device("meta"):
            model = build_model("promoe_s", **SMALL | overrides)
        return InitialWeights(model, model.settings, seed)(name, start, stop)

    whole = values()
    assert torch.equal(values(start=1000, stop=3000), whole[1000:3000])
    assert torch.equal(values(depth=4, moe={"num_experts": 2}), whole)
    assert not torch.equal(whole[:2048], whole[2048:])
    assert not torch.equal(values(seed=1), whole)
    assert not torch.equal(values(depth=4, name="blocks.3.mlp.experts.up_weight"), whole)


def test_diffusers_saves_and_loads_the_model(tmp_path):
    model, batch = random_model("diffmoe_b_e8").eval(), inputs(1, 2)
    model.save_pretrained(tmp_path)
    assert torch.equal(DiT.from_pretrained(tmp_path)(*batch).sample, model(*batch).sample)


def test_models_need_no_deepspeed():
    program = (
        "import sys, torch, moediff; moediff.load_model\n"
        f"model = moediff.build_model('diffmoe_b_e8', **{SMALL})\n"
        "model(torch.zeros(1, 4, 8, 8), torch.zeros(1), torch.tensor([0]))\n"
        "print('deepspeed' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "False\n"
