"""How a rank chooses its share of its host's resources."""

import os

import pytest
import torch

from moediff.distributed import cluster


@pytest.mark.parametrize("has_gpus", [False, True])
@pytest.mark.parametrize(("chosen", "threads"), [({}, [8]), ({"OMP_NUM_THREADS": "3"}, [])])
def test_ranks_share_the_hosts_threads_unless_the_user_has_chosen(monkeypatch, has_gpus, chosen, threads):
    limits = []
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8", **chosen})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", limits.append)
    monkeypatch.setattr(cluster, "uses_gpu", lambda: has_gpus)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)

    assert str(cluster._claim_device()) == ("cuda:5" if has_gpus else "cpu")
    assert limits == threads
