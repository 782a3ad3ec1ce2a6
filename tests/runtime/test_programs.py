import pytest
from ranks import Ranks

from runtime.programs import check_programs
from runtime.wild_programs import judge_wild_programs


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    "part",
    [
        range(8),
        pytest.param(range(8, 16), marks=pytest.mark.extra),
        pytest.param(range(16, 40), marks=pytest.mark.exhaustive),
    ],
    ids=lambda part: f"from{part.start}",
)
def test_random_programs_give_the_unsharded_answer(world, size, transport, part):
    seeds = [10_000 * size + index for index in part]
    assert all(world(size).run(check_programs, seeds, transport=transport))


@pytest.mark.parametrize(("size", "transport"), [(2, "shm"), (3, "c10d"), (3, "shm")])
def test_wild_programs_match_or_raise_by_name(size, transport):
    seeds = range(start := 1000 * size + len(transport) * 100, start + 16)
    with Ranks(size) as ranks:
        for verdicts in ranks.run(judge_wild_programs, seeds, transport=transport, seconds=180):
            assert set(verdicts.values()) == {"match", "error"}, verdicts
