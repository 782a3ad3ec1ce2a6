"""How the trainers put a model on an accelerator and read it back, on the test device."""

import pytest
import torch
from ranks import on_ranks, rank_device
from torch import nn

import lazyshard
from integrations.common import all_sharded, assert_same, moments, weights
from lazyshard._module import host_copies
from lazyshard._trainers import sharding
from lazyshard._trainers.state import load_optimizer_state


class Metric(nn.Module):
    """Like those of torchmetrics, it has state that only `to` moves."""

    total = torch.zeros(())

    def _apply(self, move):
        self.total = move(self.total)
        return self


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight, model[0].metric = model[0].weight, Metric()
    return model


@on_ranks(2, transports=["c10d"], device="sim")
def test_places_trains_and_saves_through_the_host():
    for options in {}, {"cpu_offload": True}:
        model, device = build(), rank_device()
        for _ in range(2):  # The second finds it sharded.
            sharding.ensure_sharded(model, device, options)
        assert all_sharded(model.parameters())
        assert model[0].metric.total.device == model[1].running_mean.device == device
        state = host_copies.on_host(model.state_dict())
        assert_same(dict(state), weights(build()), check_device=False)  # Buffers stay.
        assert state["0.weight"] is state["2.weight"] and state["0.weight"].is_cpu
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()

        saved, fresh = (
            host_copies.on_host(optimizer.state_dict()),
            torch.optim.Adam(model.parameters()),
        )
        load_optimizer_state(fresh, saved)
        assert all_sharded(moments(fresh))
        assert_same(host_copies.on_host(fresh.state_dict())["state"], saved["state"])


@on_ranks(2, transports=["c10d"], device="sim")
def test_refuses_a_model_that_is_sharded_on_another_device():
    with pytest.raises(
        ValueError, match=f"sharded on cpu, and the trainer runs on {rank_device().type}"
    ):
        sharding.ensure_sharded(lazyshard.shard(build()), rank_device(), {})
