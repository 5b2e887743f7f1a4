"""What `moediff sample` keeps on a rank's device: the models or its share, or else the text encoder."""

import logging
import os
from collections.abc import Iterable, Sequence

from moediff.distributed.cluster import Cluster
from moediff.distributed.device import free_memory
from moediff.errors import UserError
from moediff.families.base.conditioning import Conditioning
from moediff.families.base.text_conditioning import TextConditioning
from moediff.inference.device_model import DeviceModel

logger = logging.getLogger(__name__)

ROOMY_SHARE = 0.5  # Weights within this share of the free memory leave enough for activations and the VAE.
MAX_FEATURE_BYTES = 2**31  # The encoded prompts that a rank keeps in host memory.
MAX_SUGGESTED_RANKS = 1024


def settle_sharding(models: Sequence[DeviceModel], shard: bool | None, cluster: Cluster) -> None:
    """Shard the model and any guide if `shard` says so, or if it is None and memory is short.

    All ranks call this.
    """
    local_ranks = min(int(os.environ.get("LOCAL_SIZE", "1")), cluster.ranks)
    free = min(cluster.gather(free_memory(cluster.device, local_ranks)))
    whole, share = _bytes_on_rank(models), _bytes_on_rank(models, cluster.ranks)
    is_sharded = cluster.ranks > 1 and (
        whole > ROOMY_SHARE * free and share < whole if shard is None else shard
    )
    owner = "model's" if len(models) == 1 else "model's and the guide's"
    if (needed := share if is_sharded else whole) > free:
        cures = _cures(models, cluster.ranks if is_sharded else 1, cluster.ranks, free)
        raise UserError(
            f"The {owner} weights need {_gib(needed)} on each rank, and a rank has {_gib(free)} free.\n"
            f"What would help: {'; or '.join(cures)}."
        )
    if is_sharded:
        for model in models:
            model.shard()
        logger.info("Each rank holds %s of the %s %s of weights.", _gib(share), owner, _gib(whole))


def _cures(models: Sequence[DeviceModel], sharing: int, ranks: int, free: int) -> list[str]:
    """`sharing` of the job's `ranks` share the weights now."""
    cures = []
    if sharing < ranks and _bytes_on_rank(models, ranks) <= free:
        cures.append("leaving out --no-shard")
    if (narrow := _bytes_on_rank(models, sharing, in_bf16=True)) < _bytes_on_rank(models, sharing):
        cures.append(f"--precision bf16, which needs {_gib(narrow)}")
    counts = (2**power for power in range(1, MAX_SUGGESTED_RANKS.bit_length()))
    if enough := next(
        (each for each in counts if each > ranks and _bytes_on_rank(models, each) <= free), None
    ):
        cures.append(f"{enough} or more such ranks, as `deepspeed launch/sample.py` starts them")
    return [*cures, "a device with more memory"]


def _bytes_on_rank(models: Sequence[DeviceModel], ranks: int = 1, in_bf16: bool = False) -> int:
    return sum(model.bytes_on_rank(ranks, in_bf16) for model in models)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


class Turns:
    """Lets the text encoder and the models take turns on the device, so that it never holds both.

    The encoder works ahead, for as many batches as `MAX_FEATURE_BYTES` allows.
    """

    def __init__(self, models: Sequence[DeviceModel], conditioning: Conditioning) -> None:
        self._models, self._device, self.is_sharded = models, models[0].device, models[0].is_sharded
        self._text = conditioning if isinstance(conditioning, TextConditioning) else None
        self._stored_features = dict(self._text.constants) if self._text else {}

    def prepare(self, prompts: Sequence[str], later: Iterable[Sequence[str]]) -> None:
        """Make ready to sample a batch of `prompts`. The `later` batches follow it on this rank."""
        if (text := self._text) and not text.has_encoded(prompts):
            for model in self._models:
                model.unload()
            text.constants = dict(self._stored_features)
            text.prepare(prompts, self._device)
            for batch in later:
                if sum(values.nbytes for values in text.constants.values()) >= MAX_FEATURE_BYTES:
                    break
                text.prepare(batch, self._device)
            text.free_encoder()
        for model in self._models:
            model.load()
