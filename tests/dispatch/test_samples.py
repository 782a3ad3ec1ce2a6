import pytest

from dispatch.samples import check_modules, check_ops


@pytest.mark.parametrize("transport", ["c10d", "shm"])
@pytest.mark.parametrize(("check", "share"), [(check_ops, 0.125), (check_modules, 0.25)])
def test_a_seeded_part_of_torchs_samples_matches(world, check, share, transport):
    for report in world(2).run(check, share, 3, transport, transport=transport, seconds=300):
        assert len(report) > 30
        assert {name: entry[:2] for name, entry in report.items() if entry[0] != "match"} == {}
