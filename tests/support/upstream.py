"""The parity vectors, translated into our config keys and parameter names."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

from moediff import build_model
from moediff.config.section import validate
from moediff.convert.upstream.arguments import ARGUMENTS
from moediff.convert.upstream.dit_layout import UpstreamLayout
from moediff.convert.upstream.translation import without_ignored

VECTORS = Path(__file__).parents[1] / "parity"
MODEL_FILES = sorted(path.stem for path in VECTORS.glob("*.safetensors") if path.stem != "objectives")


def assert_matches(got, want, what=""):
    assert got.shape == want.shape, what
    assert (got - want).abs().max() <= 1e-6 + 1e-4 * want.abs().max(), what


def with_prefix(tensors, prefix):
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def read_case(name):
    """The family, the arguments of upstream's constructor, and all the file's tensors."""
    path = VECTORS / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        return file.metadata()["family"], json.loads(file.metadata()["config"]), load_file(path)


def load_case(name, kernel="auto"):
    """Our model with the file's weights, and all the file's tensors."""
    family, arguments, tensors = read_case(name)
    arguments, _ = without_ignored(arguments, ARGUMENTS[family].ignored)
    section = validate(ARGUMENTS[family], arguments).model_section()
    model = build_model("dit_s", **section, kernel=kernel)
    model.load_state_dict(translate(with_prefix(tensors, "weights/"), model))
    return model, tensors


def translate(upstream, model):
    """Weights, gradients or buffers by our names. Every tensor must find its place."""
    layout = UpstreamLayout(model)
    assert upstream.keys() <= layout.shapes.keys()
    return {
        name: layout.assemble(name, upstream) for name, keys in layout.parts.items() if keys[0] in upstream
    }
