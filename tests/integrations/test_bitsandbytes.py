"""LoRA on a base that bitsandbytes has quantized matches the unsharded model."""

import collections
import copy
import functools
import importlib.util
import sys

import pytest
import torch
import torch.distributed as dist
from cases.common import seeded
from dispatch.test_modes import OpLog
from parity import averaging_by_hand
from ranks import rank_device
from torch.utils._pytree import tree_map_only

import lazyshard
from integrations.common import (
    all_sharded,
    assert_near,
    assert_same,
    on_two_ranks,
    token_rows,
    weights,
)

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("bitsandbytes") is None, reason="it needs bitsandbytes"
)

KINDS = {
    "nf4": dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "fp4 in floats": dict(load_in_4bit=True, bnb_4bit_quant_storage=torch.float32),
    "int8": dict(load_in_8bit=True),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
CUDA_KERNELS = [
    "quantize_4bit",
    "dequantize_4bit",
    "gemm_4bit",
    "gemv_4bit",
    "quantize_blockwise",
    "dequantize_blockwise",
    "int8_vectorwise_quant",
    "int8_linear_matmul",
    "int8_mm_dequant",
    "optimizer_update_8bit_blockwise",
    "optimizer_update_32bit",
]


def import_bitsandbytes():
    sys.modules.setdefault("kernels", None)  # Or it would fetch code from the Hub.
    return importlib.import_module("bitsandbytes")


def quantized(folder, kind, seed=0):
    import_bitsandbytes()
    import peft
    import transformers

    torch.manual_seed(seed)
    folder = folder / f"base-{seed}"
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=64, intermediate_size=128, num_hidden_layers=1,
        num_attention_heads=2, attention_bias=True,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    if dist.get_rank() == 0 and not folder.exists():
        model.save_pretrained(folder)
    dist.barrier()
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.BitsAndBytesConfig(**KINDS[kind]), device_map="cpu"
    )
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))


class Run:
    def __init__(self, model):
        self.model = model
        trained = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trained, lr=0.5, momentum=0.9)

    def train(self):
        losses = []
        for step in range(2):
            rows = token_rows(2, step * 7 + dist.get_rank())
            loss = self.model.train()(rows, labels=rows).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.detach())
        return losses

    def train_by_hand(self):
        with averaging_by_hand([self.model]):
            return self.train()


@torch.no_grad()
def logits(model):
    return model.eval()(token_rows(2)).logits


def bytes_of(model):
    return {name: t.clone().view(-1).view(torch.uint8) for name, t in model.state_dict().items()}


def packed_tensors(model):
    layers = [m for m in model.modules() if type(m).__name__ in ("Linear4bit", "Linear8bitLt")]
    kept = [getattr(getattr(layer, "state", None), "CB", None) for layer in layers]
    return [layer.weight for layer in layers] + [tensor for tensor in kept if tensor is not None]


@each_kind
@on_two_ranks
def test_it_trains_at_half_the_bytes_and_then_merges(folder, *, kind):
    plain = Run(quantized(folder, kind))
    sharded = Run(lazyshard.shard(quantized(folder, kind)))
    assert_near(sharded.train(), plain.train_by_hand())
    assert all(map(lazyshard.is_sharded, packed_tensors(sharded.model)))
    stats = lazyshard.stats(sharded.model)
    assert 2 * stats.shard_bytes == sum(p.nbytes for p in plain.model.parameters())
    assert stats.private_bytes == 0
    assert_near(logits(copy.deepcopy(sharded.model)), logits(copy.deepcopy(plain.model)))
    assert_near(logits(sharded.model.merge_and_unload()), logits(plain.model.merge_and_unload()))


@each_kind
@on_two_ranks
def test_one_rank_evaluates_and_training_goes_on(folder, *, kind):
    """On some CPUs an evaluation repacks 4-bit weights, and only `state_dict` undoes that."""
    plain = Run(quantized(folder, kind))
    sharded = Run(lazyshard.shard(quantized(folder, kind)))
    reference = lazyshard.shard(quantized(folder, kind).requires_grad_(False))
    if dist.get_rank() == 0:
        assert_near([logits(sharded.model), logits(reference)], [logits(plain.model)] * 2)
        assert_same(bytes_of(sharded.model), bytes_of(plain.model))
    assert_near(sharded.train(), plain.train_by_hand())
    assert all(map(lazyshard.is_sharded, packed_tensors(sharded.model)))
    assert lazyshard.stats(sharded.model).private_bytes == 0


@each_kind
@on_two_ranks
def test_a_checkpoint_brings_the_scales_with_the_weights(folder, *, kind):
    saved = Run(lazyshard.shard(quantized(folder, kind)))
    saved.train()
    lazyshard.save(folder / "saved", saved.model, saved.optimizer)
    alone, _ = dist.new_subgroups(1)
    resumed = Run(lazyshard.shard(quantized(folder, kind, seed=1)))
    smaller = Run(lazyshard.shard(quantized(folder, kind, seed=2), group=alone))
    resumed.train()
    for run in resumed, smaller:
        lazyshard.load(folder / "saved", run.model, run.optimizer)
    assert_near(logits(copy.deepcopy(smaller.model)), logits(copy.deepcopy(saved.model)))
    assert_same(smaller.optimizer.state_dict()["state"], saved.optimizer.state_dict()["state"])
    assert_near(resumed.train(), saved.train())


@each_kind
@on_two_ranks
def test_mixed_precision_leaves_the_packed_bytes_alone(folder, *, kind):
    precision = lazyshard.MixedPrecision(torch.bfloat16)
    sharded = Run(lazyshard.shard(quantized(folder, kind), mixed_precision=precision))
    expected = Run(quantized(folder, kind)).train_by_hand()
    assert_near(sharded.train(), expected, atol=1e-2)


@each_kind
@on_two_ranks
def test_unshard_leaves_nothing_sharded(folder, *, kind):
    plain, model = quantized(folder, kind), quantized(folder, kind)
    model.train()(token_rows(2))  # An 8-bit layer moves its weight's alias at its first forward.
    assert all(map(lazyshard.is_sharded, packed_tensors(lazyshard.shard(model))))
    assert_near(logits(lazyshard.unshard(model)), logits(plain))
    assert not any(map(lazyshard.is_sharded, packed_tensors(model)))


each_optimizer = pytest.mark.parametrize(
    "name", ["AdamW8bit", "PagedAdamW8bit", "Lion8bit", "AdamW32bit"]
)


def start(name, wrap=lambda model: model):
    """Its blocks straddle the shards."""
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(75, 61), torch.nn.Linear(61, 3)))
    return model, getattr(import_bitsandbytes().optim, name)(model.parameters(), lr=0.01)


def train(model, optimizer, own_data=True):
    for step in range(3):
        x = torch.randn(4, 75, generator=seeded(step * 2 + own_data * dist.get_rank()))
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@each_optimizer
@on_two_ranks
def test_a_low_bit_optimizer_keeps_half_its_state_which_any_rank_reads(folder, *, name):
    plain, (model, optimizer) = start(name), start(name, lazyshard.shard)
    with averaging_by_hand(plain[:1]):
        expected = train(*plain)
    assert_near(train(model, optimizer), expected)
    assert lazyshard.stats(model).private_bytes == 0
    for state, whole in zip(optimizer.state.values(), plain[1].state.values(), strict=True):
        for key in {"state1", "state2"} & whole.keys():
            share = -(-whole[key].numel() // 2) * whole[key].itemsize
            assert lazyshard.local_shard(state[key]).nbytes <= share
            if dist.get_rank() == 1:
                assert_near(state[key] + 0, whole[key])
    dist.barrier()


@each_optimizer
@on_two_ranks
def test_a_low_bit_optimizer_resumes_at_other_sizes(folder, *, name):
    alone, _ = dist.new_subgroups(1)
    plain = start(name)
    expected = [train(*plain, own_data=False) for _ in range(4)]
    for group, after in zip([None, None, alone, None], expected):
        model, optimizer = start(name, functools.partial(lazyshard.shard, group=group))
        if after is not expected[0]:
            lazyshard.load(folder, model, optimizer)
        assert_near(train(model, optimizer, own_data=False), after)
        assert all_sharded(state["state1"] for state in optimizer.state.values())
        assert lazyshard.stats(model).private_bytes == 0
        dist.barrier()
        if group is None or dist.get_rank() == 0:
            lazyshard.save(folder, model, optimizer)
        dist.barrier()


@each_optimizer
@on_two_ranks
def test_a_mode_sees_the_ops_of_the_unsharded_optimizer(folder, *, name):
    def ops(model, optimizer):
        with OpLog() as log:
            train(model, optimizer)
        return log.ops

    assert ops(*start(name, lazyshard.shard)) == ops(*start(name))


@functools.cache
def with_kernels_that_take_pointers():
    """The simulator's kernels ask for each operand's address first, as those for CUDA do."""
    bitsandbytes, calls = import_bitsandbytes(), collections.Counter()

    def kernel(op, *args, **kwargs):
        calls[op.name()] += 1
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        assert all(bitsandbytes.functional.get_ptr(t).value for t in tensors if t.numel())
        copies = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        result = op(*copies, **kwargs)
        for formal, arg, value in zip(op._schema.arguments, args, copies):
            if formal.is_write and arg is not None:
                arg.copy_(value)
        return tree_map_only(torch.Tensor, lambda t: t.to(rank_device()), result)

    for name in CUDA_KERNELS:
        op = getattr(torch.ops.bitsandbytes, name).default
        torch.library.register_kernel(op, "sim", functools.partial(kernel, op))
    return bitsandbytes, calls


def check_on_the_simulator(is_quantized_first):
    bitsandbytes, calls = with_kernels_that_take_pointers()

    def build(device=None):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(80, 64),
            bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_type="nf4"),
            bitsandbytes.nn.Linear8bitLt(64, 8, bias=False, has_fp16_weights=False),
        )
        return model.to(device) if device else model

    def train(model):
        optimizer = bitsandbytes.optim.AdamW8bit(model[0].parameters(), lr=0.01)
        for step in range(3):
            x = torch.randn(4, 80, generator=seeded(step * 2 + dist.get_rank()))
            model(x.to(rank_device())).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.state[model[0].weight]["state1"]

    plain = build(rank_device())
    sharded = lazyshard.shard(build("cpu" if is_quantized_first else None), device=rank_device())
    with averaging_by_hand([plain]):
        train(plain)
    calls.clear()
    assert all_sharded([train(sharded), *packed_tensors(sharded)])
    assert {"bitsandbytes::gemm_4bit", "bitsandbytes::optimizer_update_8bit_blockwise"} <= {*calls}
    if dist.get_rank() == 1:
        x = torch.ones(1, 80, device=rank_device())
        with torch.no_grad():
            assert_near(sharded(x).cpu(), plain(x).cpu())


@pytest.mark.simulated
@pytest.mark.parametrize(("transport", "is_quantized_first"), [("c10d", True), ("peer", False)])
def test_on_a_device_whose_kernels_take_pointers(world, transport, is_quantized_first):
    world(2, "sim").run(
        check_on_the_simulator, is_quantized_first, transport=transport, seconds=180
    )


@each_kind
@on_two_ranks
def test_a_mode_sees_the_ops_of_the_unsharded_model(folder, *, kind):
    def ops(run):
        run.train()
        with OpLog() as log:
            run.train()
        return log.ops

    assert ops(Run(lazyshard.shard(quantized(folder, kind)))) == ops(Run(quantized(folder, kind)))
