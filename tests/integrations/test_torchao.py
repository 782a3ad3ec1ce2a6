"""torchao's weights, float8 training and low-bit optimizers match the unsharded model."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
from cases.common import seeded
from dispatch.test_modes import OpLog
from parallel.common import assert_same_ops
from parity import averaging_by_hand
from ranks import rank_device
from torch import nn

import lazyshard
from integrations.common import all_sharded, assert_near

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torchao") is None, reason="it needs torchao"
)
WIDTH = 128


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.base, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 16)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.to(rank_device())

    def forward(self, x):
        return self.head(self.base(x * self.gain).tanh())


class Frozen(Model):
    """For weights that have no backward."""

    def forward(self, x):
        with torch.no_grad():
            x = self.base(x)
        return self.head(x * self.gain)


def quantized(config, seed):
    from torchao import quantization

    model = Frozen(seed)
    quantization.quantize_(model.base, getattr(quantization, config)())
    return model


def nf4(seed):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    class Linear(nn.Module):
        def forward(self, x):
            return linear_nf4(x, self.weight)

    model, layer = Model(seed), Linear()
    layer.weight = nn.Parameter(to_nf4(model.base.weight.detach(), 16, 2), requires_grad=False)
    model.base = layer
    return model


def float8(seed, **options):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, **options)
    return convert_to_float8_training(Model(seed), config=config)


MODELS = {
    "int8": lambda seed: quantized("Int8WeightOnlyConfig", seed),
    "float8 weights": lambda seed: quantized("Float8WeightOnlyConfig", seed),
    "nf4": nf4,
    "float8 training": float8,
    "float8 for fsdp": lambda seed: float8(seed, enable_fsdp_float8_all_gather=True),
}
each_model = pytest.mark.parametrize("kind", MODELS)
on_both_devices = pytest.mark.parametrize(
    ("device", "transport"), [("cpu", "shm"), ("sim", "c10d"), ("sim", "peer")]
)


def inner(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [t for name in tensor.__tensor_flatten__()[0] for t in inner(getattr(tensor, name))]


def batch(seed):
    return torch.randn(16, WIDTH, generator=seeded(seed)).to(rank_device())


class Run:
    def __init__(self, model, optimizer=torch.optim.Adam):
        self.model = model
        self.optimizer = optimizer([p for p in model.parameters() if p.requires_grad], eps=1e-3)

    def train(self):
        for step in range(2):
            self.model(batch(2 * step + dist.get_rank() % 2)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.output()

    def train_by_hand(self):
        with averaging_by_hand([self.model]):
            return self.train()

    @torch.no_grad()
    def output(self):
        return self.model(batch(9)).cpu()


def check_training(kind):
    plain, run = Run(MODELS[kind](0)), Run(lazyshard.shard(MODELS[kind](dist.get_rank())))
    assert_near(run.train(), plain.train_by_hand())
    tensors = [t for p in run.model.parameters() for t in inner(p)]
    assert all_sharded(tensors) and all_sharded(run.model.parameters())
    assert all_sharded(state["exp_avg"] for state in run.optimizer.state.values())
    stats = lazyshard.stats(run.model)
    assert stats.shard_bytes <= sum(-(-t.numel() // 2) * t.itemsize for t in tensors)
    assert stats.private_bytes == 0
    if dist.get_rank() == 1:
        assert_near(run.output(), plain.output())
    assert_near(Run(copy.deepcopy(run.model)).output(), plain.output())
    assert_near(Run(lazyshard.unshard(run.model)).output(), plain.output())
    assert not any(map(lazyshard.is_sharded, run.model.parameters()))


@each_model
@on_both_devices
def test_the_inner_tensors_are_sharded_and_any_rank_reads_them(world, kind, device, transport):
    world(2, device).run(check_training, kind, transport=transport)


def check_modes(kind):
    def ops(run):
        run.train()
        with OpLog() as log:
            run.train()
        return log.ops

    assert ops(Run(lazyshard.shard(MODELS[kind](0)))) == ops(Run(MODELS[kind](0)))


@each_model
def test_a_mode_sees_the_ops_of_the_unsharded_model(world, kind):
    world(2).run(check_modes, kind)


def check_resuming(kind, folder):
    run = Run(lazyshard.shard(MODELS[kind](0)))
    run.train()
    lazyshard.save(folder / "saved", run.model, run.optimizer)
    if dist.get_rank() == 0:
        torch.save(run.model.state_dict(), folder / "weights.pt")
    dist.barrier()
    alone, _ = dist.new_subgroups(1)
    for path in folder / "saved", folder / "weights.pt":
        for model in lazyshard.shard(MODELS[kind](1), group=alone), MODELS[kind](1):
            lazyshard.load(path, model)
            assert_near(Run(model).output(), run.output())
    resumed = Run(lazyshard.shard(MODELS[kind](1)))
    lazyshard.load(folder / "saved", resumed.model, resumed.optimizer)
    assert_near(resumed.train(), run.train())


@each_model
def test_a_checkpoint_resumes_at_another_size(world, tmp_path, kind):
    world(2).run(check_resuming, kind, tmp_path)


def check_mixed_precision():
    precision = lazyshard.MixedPrecision(torch.float64)
    model = lazyshard.shard(quantized("Int8WeightOnlyConfig", 0), mixed_precision=precision)
    seen = []
    model.base.register_forward_pre_hook(lambda m, _: seen.extend(t.dtype for t in inner(m.weight)))
    expected = Run(plain := quantized("Int8WeightOnlyConfig", 0)).train_by_hand()
    assert_near(Run(model).train().float(), expected)
    assert set(seen) == {t.dtype for t in inner(plain.base.weight)}


def test_mixed_precision_leaves_quantized_weights_alone(world):
    world(2).run(check_mixed_precision)


def check_refusal():
    model = nf4(0)
    model.base.weight.requires_grad_()
    with pytest.raises(ValueError, match="'base.weight' is a NF4Tensor .* Freeze it"):
        lazyshard.shard(model)


def test_a_packed_weight_that_would_be_trained_is_refused(world):
    world(2).run(check_refusal)


def first_moment(run):
    return run.optimizer.state[run.model.base.weight]["exp_avg"]


def check_optimizer(name, folder, stance):
    from torchao import optim

    start = lambda model: Run(model, getattr(optim, name))
    plain, run = start(Model(0)), start(lazyshard.shard(Model(0)))
    with torch.compiler.set_stance(stance):
        assert_near(run.train(), plain.train_by_hand())
        lazyshard.save(folder, run.model, run.optimizer)
        alone, _ = dist.new_subgroups(1)
        resumed, whole = start(lazyshard.shard(Model(1))), start(Model(1))
        smaller, apart = start(lazyshard.shard(Model(1), group=alone)), start(Model(1))
        for each in resumed, whole, smaller, apart:
            lazyshard.load(folder, each.model, each.optimizer)
        if dist.get_rank() == 1:
            assert_near(first_moment(run).dequantize(), first_moment(whole).dequantize())
        assert_near(smaller.train(), apart.train())
        assert lazyshard.is_sharded(first_moment(smaller))
        expected = plain.train_by_hand()
        assert_near([resumed.train(), whole.train_by_hand()], [expected] * 2)
    for each in run, resumed:
        state = first_moment(each)
        assert 2 * lazyshard.local_shard(state.codes).nbytes == state.codes.nbytes
        assert all_sharded(state["exp_avg_sq"] for state in each.optimizer.state.values())
        assert lazyshard.stats(each.model).private_bytes == 0


each_optimizer = pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])


@each_optimizer
@on_both_devices
def test_a_low_bit_optimizer(world, tmp_path, name, device, transport):
    world(2, device).run(check_optimizer, name, tmp_path, "force_eager", transport=transport)


def test_a_low_bit_optimizer_with_its_compiled_step(world, tmp_path):
    world(2).run(check_optimizer, "AdamW8bit", tmp_path, "default", seconds=300)


def check_optimizer_under_a_mode(name):
    from torchao import optim

    def ops(model):
        with OpLog() as log, torch.compiler.set_stance("force_eager"):
            Run(model, getattr(optim, name)).train()
        return log.ops

    ops(Model(0))  # torchao works out its table of codes once.
    assert_same_ops(ops(lazyshard.shard(Model(0))), ops(Model(0)))


@each_optimizer
def test_a_mode_sees_the_ops_of_the_unsharded_optimizer(world, name):
    world(2).run(check_optimizer_under_a_mode, name)
