"""Runs one test body under many settings."""

import pytest
from ranks import run_body

# Ranks, device, transport and features.
SETTINGS = [
    (3, "cpu", "c10d", ""),
    (3, "cpu", "shm", "shard_grad_op"),
    (2, "cpu", "c10d", "no_shard"),
    (4, "cpu", "shm", "hybrid+specs"),
    (3, "sim", "c10d", "offload"),
    (4, "sim", "c10d", "hybrid"),
    (3, "sim", "peer", ""),
]


def under(*settings):
    """Makes a test of a function that every rank runs. It is given the features."""

    def make_test(body):
        @pytest.mark.parametrize(("size", "device", "transport", "features"), settings or SETTINGS)
        def test(world, size, device, transport, features):
            names = tuple(filter(None, features.split("+")))
            world(size, device).run(
                run_body, body.__module__, body.__name__, names, transport=transport
            )

        test.body = body
        return test

    return make_test
