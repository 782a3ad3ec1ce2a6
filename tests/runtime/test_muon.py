"""Each matrix of torch.optim.Muon is orthogonalized by one rank."""

from unittest import mock

import torch
import torch.distributed as dist
from cases.common import batch, mse
from dispatch.test_modes import OpLog
from everywhere import SETTINGS, under
from ranks import on_ranks
from torch.testing import assert_close
from twins import Twins, weights

import lazyshard


def count_iterations(step):
    name = "_zeropower_via_newtonschulz"
    with mock.patch.object(torch.optim._muon, name, wraps=getattr(torch.optim._muon, name)) as spy:
        step()
    return spy.call_count


def backward_with_the_same_gradients(twins, model):
    """The iteration is in bfloat16, where a last bit of a gradient would show."""
    mse(model, batch(twins.env, 0)).backward()
    for index, p in enumerate(model.parameters()):
        p.grad.copy_(torch.randn(p.shape, generator=torch.Generator().manual_seed(index)))


@under(*(setting for setting in SETTINGS if setting[3] != "no_shard"))
def test_the_ranks_share_out_the_matrices(features):
    twins = Twins(features)
    for options in {}, dict(nesterov=False, adjust_lr_fn="match_rms_adamw", weight_decay=0):
        counts = []
        for model in twins.sharded, twins.plain:
            matrices = [p for p in model.parameters() if p.dim() == 2]
            optimizer = torch.optim.Muon(matrices, lr=0.02, **options)
            for _ in range(2):
                backward_with_the_same_gradients(twins, model)
                count = count_iterations(optimizer.step)
            counts.append(count)
        assert_close(weights(twins.sharded), weights(twins.plain), rtol=0, atol=1e-6)
        row = 2 if "hybrid" in features else dist.get_world_size()
        assert counts[0] <= -(-counts[1] // row)
    assert lazyshard.stats(twins.sharded).private_bytes == 0


@on_ranks(2)
def test_a_mode_on_one_rank_sees_the_unsharded_step():
    twins, logs = Twins(), []
    for model in twins.sharded, twins.plain:
        optimizer = torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.02)
        backward_with_the_same_gradients(twins, model)
        with OpLog() if dist.get_rank() == 0 else torch.no_grad() as log:
            optimizer.step()
        logs.append(log and log.ops)
    assert logs[0] == logs[1]
    assert_close(weights(twins.sharded), weights(twins.plain), rtol=0, atol=1e-3)
