"""Values mean what was typed, any text survives config.yaml, and absurd input gets a quick refusal."""

import json
import random
import re
import resource
import shlex

import pytest

from moediff.cli.main import main
from moediff.config.loading import as_override, dump_config
from moediff.errors import UserError
from moediff.families.registry import built_in_network
from moediff.files import read_json
from moediff.recipes.registry import load_recipe_config
from tests.support.ranks import Ranks


def load(name, *overrides):
    return load_recipe_config(str(name), overrides, print)


@pytest.mark.parametrize(("typed", "meant"), [("00000010", 10), ("042", 42), ("089", 89), ("0_100", 100)])
def test_leading_zeros_mean_nothing(tmp_path, typed, meant):
    config = load("digits", f"checkpoint.resume_step={typed}", f"optimizer={{warmup_steps: {typed}}}")
    assert config.checkpoint.resume_step == config.optimizer.warmup_steps == meant
    (file := tmp_path / "run.yaml").write_text(re.sub("(?m)^seed: .*", f"seed: {typed}", dump_config(config)))
    assert load(file).seed == meant


@pytest.mark.parametrize("typed", ["3:50:00", "1:30.5"])
def test_a_clock_time_is_not_a_number_in_base_60(typed):
    with pytest.raises(
        UserError, match=f"train.time_limit_minutes should be a valid number, but is '{typed}'"
    ):
        load("digits", f"train.time_limit_minutes={typed}")
    assert load("pixart_digits", f"sample.prompts=[{typed}]").sample.prompts == (typed,)


def test_a_number_in_place_of_text_gets_its_cure():
    with pytest.raises(UserError, match=r"reads it as 1984\. Put it in quotes"):
        load("pixart_digits", "sample.prompts=[1984]")


def awkward_texts(count):
    pieces = ["\\", "\\\\", "${", "}", "${seed}", "$", "???", "'", '"', " ", "\n", "\r", "\t", "#", ": ", ","]
    pieces += [
        "null",
        "yes",
        "~",
        "010",
        "1e3",
        "1:30",
        "é",
        "\x85",
        "\u2028",
        "\x07",
        "🦊",
        "[",
        "*",
        "<<",
        "=",
    ]
    rng = random.Random(0)
    return [*pieces, *("".join(rng.choices(pieces, k=rng.randint(2, 5))) for _ in range(count))]


def test_any_text_survives_config_yaml(tmp_path):
    config = load("pixart_digits")
    sample = config.sample.model_copy(update={"prompts": tuple(awkward_texts(600))})
    (file := tmp_path / "config.yaml").write_bytes(
        dump_config(config.model_copy(update={"sample": sample})).encode()
    )
    assert load(file).sample.prompts == sample.prompts


def test_a_hint_sets_its_value_when_it_is_pasted():
    texts = [text for text in awkward_texts(40) if text != "null" and not text.startswith("[")]
    (pasted,) = shlex.split(as_override("sample.prompts", texts))
    assert load("pixart_digits", pasted).sample.prompts == tuple(texts)
    for text in texts[::4]:
        pasted = shlex.split(f"{as_override('vae.path', text)} {as_override('vae.subfolder', None)}")
        vae = load("digits", *pasted).vae
        assert (vae.path, vae.subfolder) == (text, None)


def growing(first, step):
    return "\n".join([f"a0: {first}", *(f"a{n + 1}: {step(f'a{n}')}" for n in range(12))])


OVERSIZED_FILES = {
    "text": growing("xxxxxxxxxx", lambda key: f"${{{key}}}" * 10),
    "empty text": growing("''", lambda key: f"${{{key}}}" * 10),
    "lists": growing("[1]", lambda key: json.dumps([f"${{{key}}}"] * 10)),
    "a resolver": growing("xxxxxxxxxx", lambda key: f"${{oc.select:{key}}}" * 10),
    "one long value": f"a: {'x' * 500_000}\nb: {'${a}' * 1000}",
    "many references": f"a: x\nb: {'${a}' * 200_000}",
    "aliases": "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12)),
    "a section in itself": "a: {b: '${a}'}",
    "brackets": "a: " + "[" * 100_000,
    "nested aliases": "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100)),
    "nested references": "a: " + "${" * 1000 + "b" + "}" * 1000,
    "digits": "seed: " + "9" * 100_000,
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_a_file_that_expands_or_nests_without_bound_is_refused(tmp_path, name):
    (file := tmp_path / "run.yaml").write_text(OVERSIZED_FILES[name])
    with pytest.raises(UserError, match=r"limit|to parent"):
        load(file)


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("digits", "model.moe.num_experts=100000000"),
        ("digits", "train.global_batch_size=1000000000"),
        ("digits", "train.routing_group_size=1000000000000000000"),
        ("digits", "model.depth=1000000"),
        ("digits", "model.hidden_size=1000000000"),
        ("digits", "model.mlp_ratio=1e9"),
        ("digits", "model.input_size=4096"),
        ("digits", "data.workers=100000"),
        ("digits", "sample.batch_size=1000000000"),
        ("digits", f"checkpoint.every={10**400}"),
        ("digits", "train.epochs=1e30"),
        ("digits", f"{'a.' * 1000}b=1"),
        ("digits", f"seed={'[' * 5000}"),
        ("pixart_digits", "model.depth=1000000"),
        ("ddpm_cifar10", "model.blocks_per_level=1000000"),
    ],
    ids=lambda value: value[:40],
)
def test_an_absurd_number_is_refused_with_its_limit(name, override):
    with pytest.raises(UserError, match=r"less than or equal to|limit|larger than 2\^128"):
        load(name, override)


def test_options_have_limits_too(capsys):
    with pytest.raises(SystemExit):
        main(["sample", "run", "--out", "samples", "--batch-size", str(10**9)])
    assert "must be at most 1,048,576" in capsys.readouterr().err


def test_a_stored_models_json_has_limits_too(tmp_path, monkeypatch):
    (file := tmp_path / "config.json").write_text('{"a":' * 100 + "1" + "}" * 100)
    with pytest.raises(UserError, match="32 levels deep"):
        read_json(file)
    monkeypatch.setattr("moediff.checkpoint.pretrained.MAX_TENSORS", 100)  # The real one takes seconds.
    with pytest.raises(UserError, match="more than 100 tensors"):
        built_in_network("PixArtTransformer2DModel", {"num_layers": 10**6, "sample_size": 8}).build()


def under_a_cap(arguments):
    with open("/proc/self/statm") as file:  # noqa: PTH123
        cap = int(file.read().split()[0]) * resource.getpagesize() + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    return main(arguments)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.hidden_size=262144", "model.depth=4"], "GiB on each rank"),
        (["model.moe.num_experts=16384", "model.hidden_size=96", "model.depth=2"], "Out of memory"),
    ],
)
def test_a_model_within_the_limits_that_cannot_fit_ends_with_a_message(tmp_path, overrides, message):
    arguments = ["train", "--config", "digits", f"output_dir={tmp_path / 'run'}", *overrides]
    with Ranks(1, tmp_path, under_a_cap, arguments) as ranks:
        output = ranks.expect(2)
    assert message in output
    assert "Traceback" not in output


@pytest.mark.parametrize("command", [["cache", "--out", "c"], ["plan"], ["import", "f.pt", "--out", "i"]])
def test_only_training_imports_what_a_config_names(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "named_by_config.py").write_text("open('imported', 'w').close()")
    (tmp_path / "run.yaml").write_text("output_dir: o\nrecipe: named_by_config.Recipe\n")
    assert main([*command, "--config", "run.yaml"]) == 2
    assert not (tmp_path / "imported").exists()
