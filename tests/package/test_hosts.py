"""Ranks on two hosts, which are network namespaces. Only ranks of different hosts talk over TCP."""

import functools
import os
import shutil
import subprocess

import pytest
from benchmarks.hosts import enter_host, ip
from cases import divergent, everyday
from parity import assert_parity, cases_in
from ranks import Ranks

from lazyshard.check import _programs
from lazyshard.check._job import Job


@pytest.fixture(scope="module")
def enter():
    """`enter(rank)` puts ranks 0 and 1 on one host, and rank 2 on the other."""
    prefix = f"lazyshard-test-{os.getpid()}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", f"{prefix}-0"]).returncode:
        pytest.skip("it needs root and iproute2")
    try:
        ip(f"netns add {prefix}-1")
        ip(f"-n {prefix}-0 link add near0 type veth peer name near1 netns {prefix}-1")
        for host in range(2):
            ip(f"-n {prefix}-{host} address add 10.77.0.{host + 1}/24 dev near{host}")
            ip(f"-n {prefix}-{host} link set near{host} up")
            ip(f"-n {prefix}-{host} link set lo up")
        yield functools.partial(enter_own_host, prefix)
    finally:
        for host in range(2):
            subprocess.run(["ip", "netns", "delete", f"{prefix}-{host}"])


def enter_own_host(prefix, rank):
    enter_host(prefix, rank // 2)


@pytest.fixture(scope="module")
def ranks(enter):
    with Ranks(3, enter_host=enter) as ranks:
        yield ranks


@pytest.mark.parametrize("case", cases_in(everyday, divergent))
def test_matches_the_unsharded_model(ranks, case):
    assert_parity(ranks, case)


def test_the_death_of_the_other_hosts_rank_is_named(enter):
    with Job(3, _programs.lose_a_rank, enter_host=enter) as job:
        job.advance(60)
        assert len(job.advance(60, ranks=range(2))) == 2
