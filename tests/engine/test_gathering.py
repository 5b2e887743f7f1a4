"""What moediff does in place of DeepSpeed's own helpers at stage 3, on three real ranks."""

from unittest.mock import patch

import torch
from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

from moediff.distributed.collectives import AllToAll
from moediff.engine.zero import internals
from tests.support.lcm import lcm_recipe, save_teacher
from tests.support.ranks import run_on_ranks
from tests.support.runs import make_trainer, tiny_trainer


def check_reduce_scatter(cluster):
    generator, world = torch.Generator().manual_seed(cluster.rank), torch.distributed.group.WORLD
    for shapes in [(6,)], [(7,)], [(1,), (4, 5), (3, 3)]:
        gradients = [torch.randn(shape, generator=generator) for shape in shapes]
        wanted = reduce_scatter_coalesced([each.clone() for each in gradients], world)
        for got, want, whole in zip(
            internals.reduce_scatter(gradients, world), wanted, gradients, strict=True
        ):
            used = max(0, min(len(got), whole.numel() - cluster.rank * len(got)))  # The rest is padding.
            assert not got[used:].any()
            torch.testing.assert_close(got[:used], want[:used])


def check_gathered_weights(cluster):
    for precision, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
        settings = "train.global_batch_size=6", f"train.precision={precision}"
        trainer, seen = tiny_trainer(cluster, "promoe_tc", *settings), {}

        def note(block, *_, seen=seen):
            seen["mlp.experts.up_weight"] = block.mlp.experts.up_weight.clone()
            seen["mlp.router.weight"] = block.mlp.router.weight.clone()

        trainer.model.module.blocks[1].register_forward_pre_hook(note)
        trainer.step(trainer.batches())
        initial = trainer.job.recipe.initial_state()
        assert torch.equal(seen["mlp.experts.up_weight"], initial["blocks.1.mlp.experts.up_weight"].to(dtype))
        assert torch.equal(seen["mlp.router.weight"], initial["blocks.1.mlp.router.weight"])


def check_gates_keep_their_bits(cluster):
    generator = torch.Generator().manual_seed(0)
    rows, gates = (
        torch.randn(3, 3, 5, generator=generator).bfloat16(),
        torch.rand(3, 3, 1, generator=generator),
    )
    sent = [rows[cluster.rank], gates[cluster.rank]]
    received = AllToAll(sent, [1] * 3, [1] * 3, torch.distributed.group.WORLD).wait()
    torch.testing.assert_close(received, (rows[:, cluster.rank], gates[:, cluster.rank]), rtol=0, atol=0)


def check_gathers_wait_for_writes(cluster, folder):
    """A CPU has no streams, so this checks the order of the calls that make a GPU's gather stream wait."""
    settings = "train.global_batch_size=6", "train.batch_reuse=2", "train.steps=4"
    trainer = make_trainer(lcm_recipe("unused", folder / "teacher", *settings), cluster)
    engines = [model.engine for model in (trainer.model, *trainer.companions)]
    owners = {parameter: engine for engine in engines for parameter in engine.module.parameters()}
    coordinators = {internals._offload(engine).get_param_coordinator(): engine for engine in engines}
    written, gathered, start = set(), set(), internals._Gather.__init__

    def wait(coordinator, _events):
        written.discard(coordinators[coordinator])

    def gather(self, flats, device, parameters, **options):
        assert owners[parameters[0]] not in written
        gathered.add(owners[parameters[0]])
        start(self, flats, device, parameters, **options)

    with (
        patch.object(PartitionedParameterCoordinator, "wait_for_external_allgather_dependencies", wait),
        patch.object(internals._Gather, "__init__", gather),
    ):
        batches = trainer.batches()
        for work in [lambda: trainer.step(batches)] * 3 + [trainer.preview, lambda: trainer.step(batches)]:
            written.update(engines)
            work()
    assert len(gathered) == 3  # The student, the teacher and the target.


def check_all(cluster, folder):
    check_reduce_scatter(cluster)
    check_gathered_weights(cluster)
    check_gates_keep_their_bits(cluster)
    check_gathers_wait_for_writes(cluster, folder)


def test_gathers_and_reductions_are_exact_and_follow_every_write(tmp_path):
    save_teacher(tmp_path / "teacher", "promoe_tc")
    run_on_ranks(check_all, 3, tmp_path, timeout=200)
