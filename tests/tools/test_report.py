import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from moediff import load_model
from moediff.checkpoint.writer import Piece
from moediff.cli.main import main
from moediff.tools.importing.run_folder import write_run
from moediff.tools.report import charts
from moediff.tools.report.history import MAX_POINTS, Series, read_history, smoothed
from tests.support.commands import succeed
from tests.support.lora import lora_recipe, random_dit, save_dit
from tests.support.report import Page, report, save_recipe, save_run
from tests.support.runs import tiny_config
from tests.support.vae import save_small_vae

NAMES = ["<script>alert(1)<script>", "\"a\" & 'b' {{ 7 }}", "$x^$", "🐈 猫"]
PROMPT = "</li><img src=x onerror=alert(1)> $x^$ 🐈"


def write_metrics(run, records, tail=""):
    run.mkdir(exist_ok=True)
    (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records) + tail)
    return run


def write_images(folder, names, size):
    random = np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(3):
            pixels = random.integers(256, size=(size, size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def odd_page(tmp_path_factory):
    """Of a run in progress whose every text is awkward, beside a dense one."""
    folder = tmp_path_factory.mktemp("report")
    data = ["data.kind=folder", f"data.path={write_images(folder / 'data', NAMES, 8)}"]
    run = save_run(folder / "run", "promoe_tc", *data).rename(folder / '<u>$x^$ "🐈"')
    settings = (run / "config.yaml").read_text().replace("prompts: []", f"prompts: ['{PROMPT}']")
    (run / "config.yaml").write_text(settings, encoding="utf-8-sig", newline="\r\n")
    records = [
        {
            "step": step,
            "loss": 1 / step,
            "$x^$<u>": 1.0,
            "held_out/loss": 2 / step,
            "expert_load/1": [0.25] * 4,
        }
        for step in (1, 2, 4)
    ]
    write_metrics(run, [*records, {"step": 5, "loss": float("nan")}], tail='{"step": 6, "lo')
    (run / "previews").mkdir()
    for step in range(0, 1100, 100):
        Image.new("L", (2400, 40), step // 5).save(run / "previews" / f"step-{step:08d}.png")
    (run / "previews" / "step-00000400.png").write_bytes(b"\x89PNG")
    dense = save_run(folder / "dense", "dense", "seed=7").rename(folder / "dense\udcff")  # It is no UTF-8.
    report(folder / "report.html", run, dense)
    return folder / "report.html"


def test_users_text_stays_text(odd_page):
    page = Page(odd_page.read_text(encoding="utf-8"))
    assert set(page.table("class")) == {*NAMES, "no class"}
    for text in PROMPT, '<u>$x^$ "🐈"', "Each term: $x^$<u>":
        assert text in page.text
    assert not page.tags & {"script", "u"}
    assert all(image["src"].startswith("data:image/") for image in page.images)


def test_a_run_in_progress_shows_what_it_has(odd_page):
    page = Page(odd_page.read_text(encoding="utf-8"))
    for text in (
        "Step 5 Last loss 0.25 Held-out loss 0.5",
        "cut short or damaged, and left out: 1.",
        "Values of loss that are not finite, and left out: 1.",
        "6 of the run's 11",
        "Step 400: the file cannot be read",
        "Training loss: none is logged for dense",
        "The model has no experts",
    ):
        assert text in page.text
    previews = page.decoded("Samples at step")
    assert [(each.size, each.getpixel((0, 0))) for each in previews] == [
        ((1200, 20), grey) for grey in (0, 40, 120, 160, 200)
    ]
    differences = {row[0]: row[1:] for row in page.tables["settings"] if len(row) == 3}
    assert differences["seed"] == ["0", "7"]
    assert differences["model.moe.router"] == ["promoe_tc", "–"]
    assert not {"optimizer.lr", "output_dir"} & set(differences)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 360])
def test_a_browser_shows_the_page_without_a_complaint(odd_page, tmp_path, width):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("There is no Chromium or Chrome on PATH.")
    # The page allows no script, so another page measures it.
    (tmp_path / "frame.html").write_text(
        f'<iframe src="{odd_page.as_uri()}" width="{width}" onload="const page = this.contentDocument;'
        "const root = page.documentElement, broken = [...page.images].filter(each => !each.naturalWidth);"
        "document.title = `shown=${page.images.length} broken=${broken.length} `"
        '+ `overflow=${root.scrollWidth - root.clientWidth}`"></iframe>'
    )
    output = succeed(
        browser,
        *["--no-sandbox"] * (os.geteuid() == 0),
        *["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"],
        *[
            "--allow-file-access-from-files",
            "--enable-logging=stderr",
            f"--user-data-dir={tmp_path / 'user'}",
        ],
        *["--dump-dom", (tmp_path / "frame.html").as_uri()],
        timeout=60,
    )
    assert f"shown={len(Page(odd_page.read_text()).images)} broken=0 overflow=0" in output
    assert "CONSOLE" not in output  # Where a request would show, as the page's policy refuses it.


def scored(distances, flops, teacher=0, **settings):
    """A score every 100 steps, each of which costs `flops`."""
    return [
        {
            "step": 100 * number,
            "grad_norm": 1 / number,
            "eval/frechet_distance": distance,
            "eval/settings": {"features": "pixels", "samples": 64} | settings,
            "compute/model_flops": flops * number,
            "compute/teacher_flops": teacher * number,
            "compute/parameters": 5000,
            "compute/active_parameters": 2000,
            "speed/images_per_second": 10.0 * number,
        }
        for number, distance in enumerate(distances, 1)
    ]


def test_runs_are_compared_on_the_cost_of_each_others_best_score(tmp_path):
    slow = write_metrics(tmp_path / "slow", scored([9, 7, 5, 4, 4.5], 1e12))
    fast = write_metrics(tmp_path / "fast", scored([6, 4, 3], 5e11, teacher=2e12))
    other = write_metrics(tmp_path / "other", scored([1], 1e12, samples=32))
    page = report(tmp_path / "report.html", slow, fast, other, save_run(tmp_path / "old", "dense"))
    assert page.tables["step"] == [
        ["Run", "slow: 4", "fast: 3"],
        ["slow", "400", "not reached"],
        ["fast", "200 (0.50×)", "300"],
    ]
    assert page.table("model_flops")["fast"]["slow: 4"] == "1e+12 (0.25×)"
    assert page.table("total_flops")["fast"]["slow: 4"] == "5e+12 (1.25×)"
    old = sum(each.numel() for each in load_model(tmp_path / "old").parameters())
    for text in (
        "different eval settings (samples), and cannot be compared",
        "No score is logged for old.",
        "Parameters 5,000, 2,000 active Compute 1.5e+12 FLOPs, and 6e+12 in the teacher",
        "Throughput 30.0 images/s Best score 4 at step 400",
        f"Parameters {old:,}",
    ):
        assert text in page.text
    counts = {"Fréchet distance against": 3 + 2, "Images per second": 1, "Gradient norm": 1}
    assert {title: len(page.decoded(title)) for title in counts} == counts


def test_a_long_series_is_thinned_to_the_means_of_its_stretches():
    values, series = np.random.default_rng(0).random((5000, 2)), Series()
    for step, row in enumerate(values):
        series.add(step, row.tolist())
    steps, means = series.points()
    assert MAX_POINTS / 2 < len(steps) <= MAX_POINTS
    assert means == pytest.approx(np.array([values[at : at + 16].mean(0) for at in range(0, 5000, 16)]))
    assert steps[[0, -1]].tolist() == [7.5, 4995.5]
    assert series.last.tolist() == values[-1].tolist()


def test_smoothing_calms_noise_and_keeps_a_trend():
    line, noise = np.linspace(3, 1, 400), np.random.default_rng(0).standard_normal(400)
    assert smoothed(line) == pytest.approx(line)
    assert smoothed(noise).std() < 0.4


def test_the_chart_over_training_shows_the_logged_loads(tmp_path, monkeypatch):
    records = [{"step": 10, "expert_load/3": [0.5, 0.5, 0]}, {"step": 20, "expert_load/3": [0, 0, 1]}]
    history = read_history(write_metrics(tmp_path, records, tail="\n[]\n\0\0") / "metrics.jsonl")
    monkeypatch.setattr(charts, "_rendered", lambda figure: figure)
    (mesh,) = charts.load_chart(history.loads["3"]).axes[0].collections
    assert mesh.get_array().tolist() == [[1.5, 0], [1.5, 0], [0, 3]]
    assert mesh.get_coordinates()[0, :, 0].tolist() == [0, 10, 20]


def test_a_thousand_classes_without_data_use_the_models_own_samples(tmp_path):
    shape = [
        "model.num_classes=1000",
        "model.in_channels=4",
        "model.class_dropout_prob=0",
        "sample.guidance=1",
    ]
    run = save_run(tmp_path / "run", "token_choice", "data.kind=synthetic", *shape)
    page = report(tmp_path / "report.html", run, "--samples", 33)
    assert "on 40 of the model's own samples" in page.text
    assert "drawn over latents" in page.text
    assert "980 more are left out" in page.text
    assert {name: row["samples"] for name, row in page.table("class").items()} == {
        str(round(index * 999 / 19)): "2" for index in range(20)
    }


def test_latents_are_decoded_and_changed_data_are_not_used(tmp_path):
    data, vae = write_images(tmp_path / "data", ["cat"], 16), save_small_vae(tmp_path / "vae")
    settings = ["data.kind=folder", f"data.path={data}", f"vae.path={vae}", "model.in_channels=4"]
    run = save_run(tmp_path / "run", "promoe_tc", *settings)
    moved = vae.rename(tmp_path / "moved")
    page = report(tmp_path / "report.html", run, "--vae", moved)
    assert "16 samples of the run's data" in page.text
    pixels = np.asarray(page.decoded("class cat")[0])
    assert (pixels[::32, ::32] != pixels[16::32, 16::32]).any()  # Finer than the 8×8 latents.

    (data / "cat" / "0.png").unlink()
    page = report(tmp_path / "report.html", run, "--vae", moved)
    assert "own samples" in page.text
    assert "does not hold the data that the model was trained on" in page.text


def test_a_lora_is_measured_merged_and_an_export_on_its_own_samples(tmp_path):
    base = save_dit(tmp_path / "base", "token_choice")
    recipe = lora_recipe(tmp_path / "lora", base)
    run = save_recipe(tmp_path / "lora", recipe, recipe.initial_weights())
    moved = base.rename(tmp_path / "moved")
    assert "Cannot open the base" in report(tmp_path / "report.html", run).text
    page = report(tmp_path / "report.html", run, moved, "--base", moved, "--samples", 4)
    assert "in routing groups of 2, on 4 samples of the run's data" in page.text
    assert "own samples, as the run's data cannot be used. The folder names no data." in page.text


def test_an_imported_run_needs_no_metrics(tmp_path):
    stored = random_dit("expert_choice")
    pieces = [
        Piece(f"weights/{name}", shape, 0, stored.tensor(name)) for name, shape in stored.shapes.items()
    ]
    write_run(tmp_path / "run", tiny_config("run", "expert_choice"), stored.network, 7000, pieces)
    text = report(tmp_path / "report.html", tmp_path / "run").text
    for part in "step 7,000", "of the run's data", "Load over training: none is logged", "saved no previews":
        assert part in text


def test_what_cannot_be_measured_is_left_out_with_its_reason(tmp_path):
    own, new = tmp_path / "a" / "run", tmp_path / "b" / "run"
    for run, settings in ((own, "recipe: my.Recipe"), (new, "train: [")):
        run.mkdir(parents=True)
        (run / "config.yaml").write_text(settings)
    damaged = save_run(tmp_path / "damaged", "token_choice")
    next(damaged.glob("checkpoints/*/rank-*")).write_bytes(b"")
    text = report(tmp_path / "new" / "report.html", own, new, damaged).text
    for reason in (
        "has no checkpoint",
        "is damaged",
        f"logged for {own}, {new}, damaged",
    ):
        assert reason in text
    assert "--samples is 0" in report(tmp_path / "report.html", damaged, "--samples", 0).text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo"], "typo does not exist"),
        (["."], ". is not a run"),
        (["run", "--out", "run/metrics.jsonl"], "ends in .html"),
        (["run", "--out", "report.html/new.html"], "Cannot write report.html/new.html"),
        (["run"] * 29, "28 runs apart, not 29"),
    ],
)
def test_mistakes_are_named_and_nothing_is_lost(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_metrics(tmp_path / "run", [{"step": 1}])
    (tmp_path / "report.html").write_text("earlier")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "earlier"
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == '{"step": 1}\n'


def test_a_full_disk_leaves_the_earlier_report(tmp_path, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    run, out = write_metrics(tmp_path / "run", [{"step": 1}]), tmp_path / "report.html"
    out.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    assert main(["report", str(run), "--out", str(out)]) == 2
    assert "No space left" in capsys.readouterr().err
    assert (out.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [out, run])
