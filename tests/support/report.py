"""Runs with random weights, and the report's page as a reader sees it."""

import base64
import io
from html.parser import HTMLParser

from PIL import Image

from moediff.checkpoint.folders import checkpoint_folder
from moediff.checkpoint.manifest import Progress, RunState
from moediff.checkpoint.writer import Piece, commit, write_pieces
from moediff.cli.main import main
from moediff.config.loading import dump_config
from moediff.engine.job import job_of
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.lora import noise
from tests.support.runs import tiny_config


def save_run(run, family, *overrides, has_real_positions=False):
    recipe = DenoisingRecipe.from_config(
        tiny_config(run, family, "model.depth=2", "train.routing_group_size=8", *overrides)
    )

    def read(name, start, stop):
        if has_real_positions and name == "position_table":
            return recipe.initial_weights()(name, start, stop)
        values = noise(name, start, stop)
        return 0.55 + values / 5 if name.endswith("threshold") else values  # DiffMoE's are probabilities.

    return save_recipe(run, recipe, read)


def save_recipe(run, recipe, read):
    """As training leaves it at step 3, without metrics."""
    model = recipe.build_model()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    tensors = model.state_dict() if job_of(recipe).saves_buffers else trained
    pieces = [
        Piece(f"weights/{name}", one.shape, 0, read(name, 0, one.numel())) for name, one in tensors.items()
    ]
    state = RunState(
        progress=Progress(step=3),
        data_fingerprint=recipe.examples.fingerprint,
        loss_scale=None,
        model_class=recipe.network.class_name,
        architecture=recipe.network.architecture,
        config=recipe.config.model_dump(mode="json"),
        class_names=recipe.class_names,
    )
    write_pieces(checkpoint_folder(run, 3), 0, pieces)
    commit(checkpoint_folder(run, 3), 1, state)
    (run / "config.yaml").write_text(dump_config(recipe.config), encoding="utf-8")
    return run


def report(out, *arguments):
    assert main(["report", "--out", str(out), "--samples", "16", *map(str, arguments)]) == 0
    return Page(out.read_text(encoding="utf-8"))


class Page(HTMLParser):
    """`tables` holds the rows of each kind of table, and `images` the attributes of each image."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.tables, self.images, self._row = "", set(), {}, [], None
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        if tag == "table":
            self._rows = self.tables.setdefault(attributes.get("data-by", "settings"), [])
        elif tag == "tr":
            self._row = []
        elif tag in ("td", "th"):
            self._row.append("")
        elif tag == "img":
            self.images.append(attributes)

    def handle_endtag(self, tag):
        if tag == "tr":
            self._rows += [self._row] if self._row[0] else []
            self._row = None

    def handle_data(self, data):
        self.text += f" {data}"
        if self._row:
            self._row[-1] += data.strip()

    def table(self, kind):
        header, *rows = self.tables[kind]
        return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}

    def decoded(self, alt):
        """Those whose description starts with `alt`."""
        urls = [image["src"] for image in self.images if image["alt"].startswith(alt)]
        return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
