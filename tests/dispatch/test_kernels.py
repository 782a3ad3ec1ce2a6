"""Kernels that the key's fallback alone would not reach."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close

import lazyshard


def twins(*shape):
    plain = torch.randn(shape)
    return lazyshard.shard_tensor(plain), plain


def through_pointer(tensor):
    return torch.from_numpy(np.from_dlpack(tensor.detach()).copy())


@on_ranks(2, ["c10d"])
def test_custom_ops_defined_after_sharding():
    sharded, plain = twins(3, 4)
    other, plain_other = twins(3, 4)
    with torch.library._scoped_library("lazyshard_test", "FRAGMENT") as library:
        for key in "CPU", "CompositeExplicitAutograd":
            library.define(f"read_{key}(Tensor x) -> Tensor")
            library.impl(f"read_{key}", lambda x: through_pointer(x) + other, key)
            assert_close(
                getattr(torch.ops.lazyshard_test, f"read_{key}")(sharded), plain + plain_other
            )
        library.define("decomposed(Tensor x) -> Tensor")
        library.impl("decomposed", lambda x: x * 2, "CompositeImplicitAutograd")
        assert_close(torch.ops.lazyshard_test.decomposed(sharded), plain * 2)
        assert_close(torch.ops.lazyshard_test.decomposed(plain.to_sparse()).to_dense(), plain * 2)

    @torch.library.custom_op("lazyshard_test::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        np.from_dlpack(x)[:] *= 2

    double_(sharded)
    assert_close(sharded.clone(), plain * 2)


@on_ranks(2)
def test_sparse_and_mkldnn_operands():
    sharded, plain = twins(4, 4)
    coo = torch.randn(4, 4).relu().to_sparse()
    indices = torch.tensor([[0, 2, 3, 5]])
    uses = [
        lambda w: torch.sparse.mm(coo, w),
        lambda w: coo.to_sparse_csr() @ w,
        lambda w: w + coo,
        lambda w: w.sparse_mask(coo),
        lambda w: w.to_sparse() * 2,
        lambda w: torch.sparse_coo_tensor(indices, w[0], (6,), check_invariants=True) * 2,
        lambda w: w.to_mkldnn().relu(),
        lambda w: w.add_(coo).clone(),
    ]
    for use in uses:
        assert_close(use(sharded).to_dense(), use(plain).to_dense())


@on_ranks(2)
def test_nested_operands():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    plain = nn.TransformerEncoder(layer, 2).eval()
    sharded = lazyshard.shard(copy.deepcopy(plain))
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        assert_close(*(model(x, src_key_padding_mask=padding) for model in (sharded, plain)))
        for layout in torch.strided, torch.jagged:
            nested = torch.nested.nested_tensor([x[0, :3], x[1]], layout=layout)
            assert_close(*(model.layers[0].linear1(nested).unbind() for model in (sharded, plain)))


@on_ranks(2, ["c10d"])
def test_a_composite_that_reads_before_it_dispatches():
    sharded, plain = twins(2, 3, 8)
    assert_close(F.max_pool1d(sharded, 2), F.max_pool1d(plain, 2))
    with torch.inference_mode():
        assert_close(F.max_pool1d(sharded, 2), F.max_pool1d(plain, 2))


@on_ranks(3, ["c10d"])
def test_a_scope_keeps_results_sharded_and_gathers_nothing():
    sharded, plain = twins(5, 7)
    compute = lambda t: [(t * 2).sqrt(), torch.zeros_like(t), t.double(), t.t().clone(), t > 0]
    reduce = lambda t: [
        t.sum(),
        t.mean(),
        t.max(),
        t.min(),
        t.norm(),
        t.norm(0),
        t.norm(-1),
        t.sum((0, 1), keepdim=True),
    ]
    with lazyshard.collective():
        results, numbers = compute(sharded), reduce(sharded)
    assert lazyshard.stats(sharded).gathers == lazyshard.stats(sharded).requests == 0
    assert all(map(lazyshard.is_sharded, results))
    assert_close([r.clone() for r in results], compute(plain), equal_nan=True)
    assert_close(numbers, reduce(plain))
