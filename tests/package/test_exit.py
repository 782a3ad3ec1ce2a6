"""The exit handshake."""

import multiprocessing
import re
import time

import torch
import torch.distributed as dist
from launch import start_ranks
from ranks import on_ranks

import lazyshard


def test_a_rank_reads_after_the_others_have_finished():
    results = start_ranks(
        3,
        """
model = lazyshard.shard(torch.nn.Linear(5, 5), transport="c10d")
model.weight.data.fill_(2)
dist.destroy_process_group()
if rank == 1:
    time.sleep(2)
    print(model.weight.sum().item())
""",
    )
    assert results == [(0, ""), (0, "50.0\n"), (0, "")]


def test_a_rank_that_fails_does_not_wait_and_is_named():
    (status, output), (failed, _) = start_ranks(
        2,
        """
model = lazyshard.shard(torch.nn.Linear(5, 5))
if rank == 1:
    raise SystemExit(3)
model(torch.ones(5)).sum().backward()
""",
    )
    assert (status, failed) == (1, 3) and "lazyshard: rank 1 " in output


def read_late(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    tensor = lazyshard.shard_tensor(torch.ones(4))
    time.sleep(rank)
    assert rank == 0 or tensor.sum() == 4


def test_forked_ranks_shake_hands_too(tmp_path):
    context = multiprocessing.get_context("forkserver")
    ranks = [
        context.Process(target=read_late, args=(rank, (tmp_path / "store").as_uri()))
        for rank in range(2)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]


@on_ranks(2)
def test_data_loader_workers_come_and_go():
    model = lazyshard.shard(torch.nn.Linear(3, 1))
    loader = torch.utils.data.DataLoader(
        torch.ones(8, 3), 4, num_workers=1, multiprocessing_context="fork"
    )
    for x in [*loader, *loader]:
        model(x).sum().backward()
    assert model.bias.grad.item() == 16


def test_a_rule_that_is_found_broken_at_exit_fails_the_job():
    source = """
model = lazyshard.shard(torch.nn.Linear(5, 5))
model.weight.sum().backward()
if rank == 1:
    torch.nn.utils.clip_grad_norm_(model.weight, 1.0)
"""
    for status, output in start_ranks(2, source):
        assert status == 1 and re.search(
            "rank 1 made aten::.*mul_ on the gradient of 'weight'", output
        )


def test_a_last_evaluation_may_outlast_the_timeout():
    source = """
import datetime
model = lazyshard.shard(torch.nn.Linear(5, 5), timeout=datetime.timedelta(seconds=2))
model.weight.data.fill_(2)
if rank == 0:
    time.sleep(6)
    print(model.weight.sum().item())
"""
    assert start_ranks(2, source) == [(0, "50.0\n"), (0, "")]
