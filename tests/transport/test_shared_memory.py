import contextlib
import logging
import os
import resource
import unittest

import pytest
import torch
import torch.distributed as dist
from cases.common import Net, train
from parity import Env
from ranks import on_ranks

import lazyshard


def bytes_received_in_training(group=None):
    model = lazyshard.shard(Net(), group=group)
    train(Env(True, ""), model)
    return lazyshard.stats(model).received_bytes


@on_ranks(2, ["auto"])
def test_ranks_on_one_host_share_memory_that_has_no_name():
    before = set(os.listdir("/dev/shm"))
    assert bytes_received_in_training() == 0
    assert set(os.listdir("/dev/shm")) <= before


@contextlib.contextmanager
def without_shared_memory_on_rank_0():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_ranks(4, ["auto"])
def test_every_row_falls_back_if_one_must():
    mesh = dist.init_device_mesh("cpu", (2, 2))
    lazyshard.shard(Net(), group=mesh)  # The ranks meet through a file.
    with without_shared_memory_on_rank_0():
        assert bytes_received_in_training(mesh) > 0


@on_ranks(2, ["auto"])
def test_auto_falls_back_and_says_why():
    with without_shared_memory_on_rank_0():
        with unittest.TestCase().assertLogs("lazyshard", logging.INFO) as logs:
            assert bytes_received_in_training() > 0
        assert "rank 0 could not create shared memory (File too large)" in logs.output[0]
        model = Net()
        with pytest.raises(ValueError, match="'shm' cannot be used: rank 0 could not .*'c10d'"):
            lazyshard.shard(model, transport="shm")
        assert not any(map(lazyshard.is_sharded, model.parameters()))


@on_ranks(2, ["shm"])
def test_a_write_through_a_raw_pointer_reaches_no_peer():
    bias = lazyshard.shard(Net()).head.bias.detach()
    before = bias.clone()
    with lazyshard.gathered(bias):
        torch.from_dlpack(bias).zero_()
    dist.barrier()
    assert bias.equal(before)
