import pytest

from runtime.programs import check_programs


@pytest.mark.parametrize("size", [2, 3, 4])
def test_random_programs_give_the_unsharded_answer(world, size, transport):
    seeds = range(10_000 * size, 10_000 * size + 8)
    assert all(world(size).run(check_programs, seeds, transport=transport))
