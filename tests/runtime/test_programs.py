from unittest import mock

import pytest
import torch
from ranks import DEVICE_TRANSPORTS, Ranks

from lazyshard._patches import graph_pieces
from runtime.programs import CompiledProgram, check_programs
from runtime.wild_programs import judge_wild_programs

in_parts = pytest.mark.parametrize(
    "part",
    [
        range(8),
        pytest.param(range(8, 16), marks=pytest.mark.extra),
        pytest.param(range(16, 40), marks=pytest.mark.exhaustive),
    ],
    ids=lambda part: f"from{part.start}",
)


@pytest.mark.parametrize("size", [2, 3, 4])
@in_parts
def test_random_programs_give_the_unsharded_answer(world, size, transport, part):
    seeds = [10_000 * size + index for index in part]
    assert all(world(size).run(check_programs, seeds, transport=transport))


def count_pieces_in(seeds):
    with mock.patch.object(graph_pieces, "compile_all", wraps=graph_pieces.compile_all) as spy:
        torch.compiler.reset()
        assert check_programs(seeds, CompiledProgram)
    torch.compiler.reset()
    return [len(set(call.args[2].values())) for call in spy.call_args_list]


@pytest.mark.extra
def test_they_do_with_a_compiled_forward(world, transport):
    seeds = range(30_002, 30_050, 4)  # Each has four layers.
    for pieces in world(3).run(count_pieces_in, seeds, transport=transport, seconds=300):
        assert pieces and min(pieces) > 2


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
@in_parts
def test_they_do_on_a_device(world, size, transport, part):
    seeds = [20_000 * size + index for index in part]
    assert all(world(size, "sim").run(check_programs, seeds, transport=transport))


@pytest.mark.parametrize(
    ("size", "device", "transport"),
    [
        (2, "cpu", "shm"),
        (3, "cpu", "c10d"),
        (3, "cpu", "shm"),
        *(pytest.param(3, "sim", name, marks=pytest.mark.extra) for name in DEVICE_TRANSPORTS),
        *(pytest.param(2, "sim", name, marks=pytest.mark.exhaustive) for name in DEVICE_TRANSPORTS),
    ],
)
def test_wild_programs_match(size, device, transport):
    seeds = range(start := 1000 * size + len(transport) * 100, start + 16)
    with Ranks(size, device) as ranks:
        for verdicts in ranks.run(judge_wild_programs, seeds, transport=transport, seconds=180):
            assert set(verdicts.values()) == {"match"}, verdicts
