"""What users' recipes, data sets and pipelines may be like, and what they are told if they are not."""

import json
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

from moediff.config.loading import dump_config
from moediff.config.pipeline import PipelineConfig
from moediff.data.stream import ExampleStream
from moediff.engine.recipe_outputs import named_values
from moediff.engine.zero.placement import Placer
from moediff.engine.zero.user_models import watch_outputs
from moediff.errors import UserError
from moediff.families.base.recipe_model import _into_training_mode
from moediff.inference.components import load_component
from moediff.recipes.own.dataset import DatasetExamples
from moediff.recipes.own.snapshots import SnapshotWriter
from moediff.recipes.registry import load_recipe_config
from tests.support.own import Points, own_config, own_recipe
from tests.support.text import save_tiny_pixart

CPU, LOSS = torch.device("cpu"), torch.ones(2, requires_grad=True)
POINTS = "data.name=tests.support.own.Points"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["Plain", "settings.widht=3"], "Unknown key settings.widht. Did you mean settings.width?"),
        (["Plain", "settings.width=wide"], "settings.width should be a valid integer"),
        (["Plane"], "own.py has no class Plane"),
        (["Points"], "not a subclass of moediff's Recipe"),
        (["Plain", "recipe=nowhere.Plain"], "there is no module nowhere"),
        (["Plain", "recipe=my/recipe.py"], "or a path such as my_module.MyRecipe"),
        (["Plain", "recipe=moediff.Recipe"], "needs the methods losses and model"),
        (["Named"], "Set data.name, or give it a dataset() method"),
        (["Named", POINTS, "data.arguments={cuont: 3}"], "unexpected keyword argument 'cuont'"),
        (["Named", POINTS, "data.arguments={count: 0}"], "is empty"),
        (["Plain", "validation.samples=3"], "must be a multiple of train.global_batch_size (8)"),
        (["Plain", "frozen_checksum=0"], "frozen_checksum is 0"),
        (["Pretrained"], "Set pipeline.path"),
        (["Plain", POINTS], "data.name and data.arguments would have no effect"),
        (["Plain", "pipeline.components.vea.path=x"], "pipeline.components.vea would have no effect"),
    ],
)
def test_mistakes_name_the_cause(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        own_recipe(*settings)


def test_a_recipe_is_found_in_the_working_folder_and_its_saved_config_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_recipes.py").write_text(
        "from tests.support.own import Plain\n"
        "class Mine(Plain):\n"
        "    class Settings:\n"
        "        width: int\n"
        "        title: str = ''\n"
        "        sizes: tuple[int, ...] = (1, 2)\n"
    )
    config = own_config("run", "Plain", "recipe=my_recipes.Mine", "settings.title=007")
    assert config.settings == {"width": 6, "title": "007", "sizes": [1, 2]}
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_recipe_config("saved.yaml", [], print) == config


def test_each_example_has_its_own_random_numbers():
    recipe = own_recipe("Named", POINTS, "data.arguments={count: 2}")
    stream = ExampleStream(recipe.examples, seed=0)
    whole = stream.batch(range(6))["x"]
    assert torch.equal(stream.batch(range(4, 6))["x"], whole[4:])
    assert [len(column.unique()) for column in whole.T] == [2, 6, 6, 6]


def examples_of(dataset):
    return DatasetExamples(dataset, lambda item: item, own_config("unused", "Plain"))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (iter([1]), "needs __len__ and __getitem__"),
        ([(1, 2)], "Item 0 of the data set is a tuple"),
        ([{"caption": "a cat"}], "'caption' of item 0 is a str"),
        ([{"x": [1]}, {"x": [1, 2]}], "Item 1 of the data set gives {'x': 'int64[2]'}, but item 0"),
    ],
)
def test_data_that_cannot_be_batched_are_refused(dataset, message):
    with pytest.raises(UserError, match=re.escape(message)):
        ExampleStream(examples_of(dataset), seed=0).batch(range(2))


def test_a_data_sets_error_names_the_item_and_the_place():
    class Broken(Points):
        def __getitem__(self, index):
            return {"x": 1 / (index - 3)}

    with pytest.raises(UserError, match=r"item 3 .* ZeroDivisionError: .*test_mistakes\.py, line \d+"):
        ExampleStream(examples_of(Broken(4)), seed=0).batch(range(4))


def test_a_dataclass_as_output_is_refused_where_zero_3_must_find_its_tensors():
    x = torch.ones(1, device="meta")
    model = own_recipe("Boxed").build_model()
    assert model(x).sample.requires_grad
    watch_outputs(model)
    with pytest.raises(UserError, match="Boxing returns an object of the class Box"):
        model(x)


def test_a_shared_buffer_moves_for_all_its_owners():
    model, table = nn.Sequential(nn.Identity(), nn.Identity()), torch.ones(2)
    for layer in model:
        layer.register_buffer("table", table)
    Placer(model, {}, None, torch.device("meta"), torch.float32, None).place_buffers()
    assert model[0].table.is_meta
    assert model[1].table is model[0].table


def test_dropout_is_on_under_peft_and_off_in_a_frozen_teacher():
    from peft import LoraConfig, get_peft_model

    def pretrained():
        return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Dropout())).eval()

    student = get_peft_model(pretrained(), LoraConfig(target_modules="0"))
    teacher = pretrained().requires_grad_(False)
    _into_training_mode(nn.ModuleList([student, teacher]))
    assert all(module.training for module in student.modules())
    assert not any(module.training for module in teacher.modules())


def test_a_component_that_is_not_asked_for_must_be_in_the_pipeline(tmp_path):
    (tmp_path / "model_index.json").write_text('{"vae": ["diffusers", "AutoencoderKL"]}')
    settings = "Plain", f"pipeline.path={tmp_path}"
    assert own_recipe(*settings, "pipeline.components={vae: null}").recipe.component("vae") is None
    with pytest.raises(UserError, match="no such component, only vae"):
        own_recipe(*settings, "pipeline.components={vea: null}")


def test_a_global_batch_comes_from_one_bucket():
    class Lines(Points):
        buckets = np.array([7, 3] * 16)

        def __getitem__(self, index):
            return {"x": np.zeros(self.buckets[index])}

    stream = ExampleStream(examples_of(Lines(32)), seed=0)
    lengths = [stream.batch(range(first, first + 8))["x"].shape[1] for first in range(0, 32, 8)]
    assert sorted(lengths) == [3, 3, 7, 7]


def test_metrics_never_train_and_replace_their_namesake_in_the_log():
    outputs = {"metric/b": LOSS * 5, "b": LOSS * 2, "loss_weight": 0.5, "a": LOSS.detach(), "metric/c": LOSS}
    trained, logged, _ = named_values(outputs, CPU)
    assert trained == {"b": 2}
    assert list(logged.items()) == [("a", 1), ("b", 5), ("c", 1), ("loss_weight", 0.5)]
    assert not any(value.requires_grad for value in logged.values())


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (None, "returned a NoneType"),
        ({"mse": LOSS, "note": "text"}, "returned a str as 'note'"),
        ({"mse": LOSS, "prediction": LOSS.expand(3, 2)}, "name it metric/prediction"),
        ({"mse": LOSS, "loss": LOSS}, "Leave out a total"),
        ({"mse": LOSS, "metric/lr": 1}, "a name that the log has already"),
    ],
)
def test_unclear_outputs_are_refused(outputs, message):
    with pytest.raises(UserError, match=message):
        named_values(outputs, CPU)


def test_an_adapters_snapshot_may_not_lose_other_trained_weights():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), LoraConfig(target_modules=["0"]))
    model.base_model.model[1].requires_grad_()
    with pytest.raises(UserError, match=r"would lack the trained base_model\.model\.1\.bias"):
        SnapshotWriter(model)


def test_components_can_be_moved_changed_and_dropped(tmp_path):
    first, second = (str(save_tiny_pixart(tmp_path / str(seed), seed, num_layers=1)) for seed in range(2))

    def load(name, **changes):
        return load_component(PipelineConfig(path=first, components=changes), name, None)

    moved = load("vae", vae={"path": second, "subfolder": "vae"}).quant_conv.weight
    assert torch.equal(moved, load("vae", vae={"path": f"{second}/vae"}).quant_conv.weight)
    assert not torch.equal(moved, load("vae").quant_conv.weight)
    assert load("vae", vae=None) is None
    assert load("transformer", transformer={"config": {"dropout": 0.25}}).config.dropout == 0.25
    assert load("text_encoder")(torch.tensor([load("tokenizer")("a").input_ids])).last_hidden_state.any()
    assert load("scheduler", scheduler={"config": {"clip_sample": True}}).config.clip_sample

    index = tmp_path / "0/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"extra": ["their_code", "Model"]}))
    for name, changes, message in [
        ("unet", {}, "has no component unet, only"),
        ("extra", {}, "not a class of diffusers or transformers"),
        ("transformer", {"config": {"dropuot": 0.25}}, "has no setting dropuot"),
        ("transformer", {"config": {"num_layers": 2}}, "Its files lack"),
    ]:
        with pytest.raises(UserError, match=message):
            load(name, **{name: changes})
