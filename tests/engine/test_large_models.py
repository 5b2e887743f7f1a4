"""No rank holds or reads a whole model, and the ranks share the work on snapshots and checksums."""

import json
import os
import socket

import pytest
import torch

from moediff.checkpoint import weight_writer
from moediff.checkpoint.folders import snapshot_folder
from moediff.distributed.cluster import sharing_work
from moediff.distributed.once_per_host import once_per_host
from moediff.engine.cluster import join_cluster
from moediff.engine.saving.snapshots import write_snapshot
from moediff.errors import TrainingError, UserError
from moediff.inference.loading import load_model
from moediff.models.dit import DiT
from tests.engine.measure_rank_memory import measure
from tests.support.ranks import Ranks
from tests.support.runs import save_now, tiny_trainer

pytestmark = pytest.mark.thorough


def test_a_rank_stays_near_its_share(tmp_path):
    """With 4 ranks and 12 blocks, a share is a quarter of the model, and a block a tenth."""
    whole, gains, reads = measure(tmp_path, blocks=12, ranks=4)
    share, block = whole / 4, whole / 10
    limits = {
        "start lora": share + 2 * block,
        "start finetune": 3 * share + 2 * block,  # The weights, their gradient and their EMA.
        "held-out loss": 4 * block,
        "preview": 4 * block,
        "snapshot": 2 * block,
        "export": 2 * block,
        "sample fp32": share + 5 * block,  # Two blocks are gathered, and Gloo copies one of them.
        "sample bf16": share / 2 + 4 * block,
    }

    assert gains.keys() == limits.keys()
    assert {task: gain / limits[task] for task, gain in gains.items() if gain > limits[task]} == {}
    assert whole < reads["start lora"] < 3 * whole  # Once for the checksum, and once in shares.


def ask_before_joining(folder):
    rank = os.environ["RANK"]

    def compute(subject):
        (folder / f"computed-{subject}-{rank}").touch()
        if subject == "broken":
            raise UserError("It is damaged.")
        return f"{subject} from {rank}"

    answers = [once_per_host("file", lambda name=name: compute(name)) for name in ("first", "changed")]
    with pytest.raises(UserError, match="It is damaged"):
        once_per_host("other file", lambda: compute("broken"))
    if rank == "2":
        socket.gethostname = lambda: "elsewhere"
    answers.append(once_per_host("copied file", lambda: compute("copy")))
    (folder / f"answers-{rank}.json").write_text(json.dumps(answers))


def share_work(folder):
    weight_writer.MAX_SINGLE_FILE_BYTES = weight_writer.SHARD_BYTES = 30_000
    write, written = weight_writer.write_safetensors, []
    weight_writer.write_safetensors = lambda path, *rest: (written.append(path), write(path, *rest))
    with sharing_work():
        ask_before_joining(folder)
    with join_cluster() as cluster:
        sizes = ["train.global_batch_size=12", "train.routing_group_size=4", "parallel.zero_stage=3"]
        trainer, run = tiny_trainer(cluster, "diffmoe", *sizes), folder / "run"
        trainer.step(trainer.batches())
        save_now(trainer, run)
        snapshot = snapshot_folder(run, 1)
        write_snapshot(trainer, run)
        files = cluster.gather([str(path.relative_to(snapshot.with_suffix(".partial"))) for path in written])
        if cluster.is_main:
            snapshot.rename(folder / "snapshot")
            (folder / "files.json").write_text(json.dumps(files))
            # A folder in the place of a file that the last rank writes makes that rank alone fail.
            (snapshot.with_suffix(".partial") / files[-1][0]).mkdir(parents=True)
        with pytest.raises(TrainingError, match=r"(?s)Cannot write .* intact.*Seen by rank 2"):
            write_snapshot(trainer, run)
        assert not any(snapshot.parent.iterdir())


def test_three_ranks_share_checksums_and_snapshots(tmp_path):
    with Ranks(3, tmp_path, share_work, tmp_path) as ranks:
        ranks.expect(0, 0, 0)

    counts = {name: len(list(tmp_path.glob(f"computed-{name}-*"))) for name in ("first", "changed", "copy")}
    assert counts == {"first": 1, "changed": 1, "copy": 2}
    answers = [json.loads((tmp_path / f"answers-{rank}.json").read_text()) for rank in range(3)]
    assert answers[0] == answers[1] != answers[2] == [*answers[0][:2], "copy from 2"]
    assert answers[0][1].startswith("changed")

    files = json.loads((tmp_path / "files.json").read_text())
    assert max(map(len, files)) - min(map(len, files)) <= 1
    assert sum(map(len, files)) == len(list(tmp_path.glob("snapshot/*/*.safetensors")))
    for weights, name in ("live", "transformer"), ("ema", "transformer_ema"):
        want = load_model(tmp_path / "run", weights).state_dict()
        got = DiT.from_pretrained(tmp_path / "snapshot" / name).state_dict()
        torch.testing.assert_close(got, want, rtol=0, atol=0)
