import pytest

from dispatch.samples import check_modules, check_ops, check_ops_on_units

extra, exhaustive = pytest.mark.extra, pytest.mark.exhaustive
# Each entry draws a number, seeded by the transport, and runs where that falls in the share.
SHARES = [
    (check_ops, "c10d", (0, 0.125)),
    (check_ops_on_units, "shm", (0, 0.125)),
    (check_modules, "c10d", (0, 0.25)),
    (check_modules, "shm", (0, 0.25)),
    pytest.param(check_ops, "c10d", (0.125, 0.25), marks=extra),
    pytest.param(check_ops, "shm", (0, 0.25), marks=extra),
    pytest.param(check_ops_on_units, "c10d", (0, 0.25), marks=extra),
    pytest.param(check_ops, "c10d", (0.25, 1), marks=exhaustive),
    pytest.param(check_ops_on_units, "c10d", (0.25, 1), marks=exhaustive),
    pytest.param(check_ops_on_units, "shm", (0.125, 1), marks=exhaustive),
    pytest.param(check_modules, "c10d", (0.25, 1), marks=exhaustive),
    pytest.param(check_modules, "shm", (0.25, 1), marks=exhaustive),
]
# It would have to grow its target. See docs/contract.md.
REFUSED = {"addbmm in place": "would reshape"}


@pytest.mark.parametrize(("check", "transport", "share"), SHARES)
def test_a_seeded_part_of_torchs_samples_matches(world, check, transport, share):
    for report in world(2).run(check, share, 3, transport, transport=transport, seconds=900):
        assert len(report) > 30
        for name, (verdict, detail, _) in report.items():
            is_refused = verdict == "raises" and name in REFUSED and REFUSED[name] in detail
            assert verdict == "match" or is_refused, (name, verdict, detail)
