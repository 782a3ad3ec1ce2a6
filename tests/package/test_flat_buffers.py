"""Parameters that are views of a plain tensor, which the program may still edit."""

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net
from ranks import on_ranks
from torch import nn

import lazyshard

pytestmark = pytest.mark.core


def flatten(parameters):
    flat = torch.cat([p.detach().flatten() for p in parameters])
    for p, part in zip(parameters, flat.split([p.numel() for p in parameters])):
        p.data = part.view_as(p)
    return flat


@on_ranks(2, ["shm"])
def test_views_of_a_buffer_stay_whole_while_the_program_holds_it():
    model = Net()
    flat = flatten(list(model.parameters()))
    with pytest.warns(UserWarning, match="16 parameters stay whole, 'stem.weight' first"):
        lazyshard.shard(model)
    flat.fill_(1)
    model.head.bias.data.mul_(2)
    assert model.head.weight.eq(1).all() and flat[-1] == 2
    assert lazyshard.stats(model).private_bytes == flat.nbytes
    model = Net()
    flat = flatten(list(model.head.parameters()))
    with pytest.warns(UserWarning, match="2 parameters stay whole, 'head.weight' first"):
        lazyshard.shard(model)
    assert lazyshard.is_sharded(model.stem.bias) and not lazyshard.is_sharded(model.head.bias)
    flat.zero_()
    output = model(PROBE)
    (output.sum() * dist.get_rank()).backward()
    assert not output.any() and model.head.bias.grad.tolist() == [len(PROBE) / 2] * 4


@on_ranks(2, ["shm"])
def test_an_edit_to_what_was_assigned_to_data_is_not_lost():
    model = lazyshard.shard(nn.Linear(2, 1))
    vector = torch.ones(3)
    for expected in 3, 6:
        nn.utils.vector_to_parameters(vector, model.parameters())
        assert model(torch.ones(2)) == expected
        vector *= 2
        with pytest.raises(RuntimeError, match="assigned to the .data of 'bias'.* Assign it again"):
            model.bias.sum()


@on_ranks(2, ["shm"])
def test_nor_one_to_what_has_since_been_dropped_or_to_a_flat_buffer_after_a_write():
    model = lazyshard.shard(nn.Linear(2, 1))
    model.bias.data = value = torch.ones(1)
    value *= 2
    del value
    with pytest.raises(RuntimeError, match="assigned to the .data of 'bias'"):
        model(torch.ones(2))
    model.bias.data = torch.ones(1)
    flat = flatten(list(model.parameters()))
    model.load_state_dict(nn.Linear(2, 1).state_dict())
    model(torch.ones(2)).backward()
    flat += 1
    with pytest.raises(RuntimeError, match="assigned to the .data of"):
        model(torch.ones(2)).backward()
