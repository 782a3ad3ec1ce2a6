"""`lazyshard.hf.Accelerator`, beside the stock one under DDP."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import NARROW_TOLERANCE
from torch import nn

import lazyshard
from integrations.common import (
    all_sharded,
    assert_near,
    assert_same,
    moments,
    on_two_ranks,
    reset_accelerate,
    tiny_gpt2,
    token_rows,
    weights,
)


class Job:
    def __init__(self, model, stock=False, **options):
        import accelerate

        reset_accelerate()
        cls = accelerate.Accelerator if stock else lazyshard.hf.Accelerator
        self.accelerator = cls(cpu=True, gradient_accumulation_steps=2, **options)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = torch.utils.data.DataLoader(token_rows(16), batch_size=2)
        self.model, self.optimizer, self.schedule, self.loader = self.accelerator.prepare(
            model, optimizer, schedule, loader
        )
        self.norms, self.gradients_sharded = [], set()

    def epoch(self):
        for ids in self.loader:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(ids, labels=ids).loss)
                self.gradients_sharded.add(all_sharded(p.grad for p in self.model.parameters()))
                if self.accelerator.sync_gradients:
                    self.norms.append(
                        self.accelerator.clip_grad_norm_(self.model.parameters(), 0.1)
                    )
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        return weights(self.accelerator.unwrap_model(self.model))


@pytest.mark.parametrize("precision", ["no", "bf16"])
@on_two_ranks
def test_trains_as_under_ddp(folder, *, precision):
    stock = Job(tiny_gpt2(seed=dist.get_rank()), stock=True, mixed_precision=precision)
    assert isinstance(stock.model, nn.parallel.DistributedDataParallel)
    expected = stock.epoch(), stock.norms
    model, dtypes = tiny_gpt2(seed=dist.get_rank()), set()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    ours = Job(model, mixed_precision=precision)
    narrow = dict(rtol=NARROW_TOLERANCE, atol=1e-3) if precision == "bf16" else {}
    assert_near((ours.epoch(), ours.norms), expected, **narrow)
    assert min(ours.norms) > 0.1 and ours.gradients_sharded == {True}
    assert dtypes == {torch.bfloat16 if narrow else torch.float32}
    assert ours.accelerator.unwrap_model(ours.model, keep_fp32_wrapper=False) is model
    assert model(token_rows(1)).logits.dtype == torch.float32 and torch.float32 in dtypes


@on_two_ranks
def test_exports_plain_weights(folder):
    import transformers

    job = Job(tiny_gpt2())
    expected = job.epoch()
    if dist.get_rank() == 1:
        state = job.accelerator.get_state_dict(job.model)
        assert_same(dict(state), expected)
        assert not any(map(lazyshard.is_sharded, state.values()))
        assert state["lm_head.weight"] is state["transformer.wte.weight"]
        job.model.config.save_pretrained(folder)
    job.accelerator.save_model(job.model, folder, max_shard_size="8KB")
    dist.barrier()
    assert (folder / "model.safetensors.index.json").exists()
    assert_same(weights(transformers.AutoModelForCausalLM.from_pretrained(folder)), expected)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("safe", [True, False])
@on_two_ranks
def test_resumes_to_the_same_bits(folder, *, safe, strict):
    from accelerate.utils import ProjectConfiguration

    naming = lambda: ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
    first = Job(tiny_gpt2(dropout=0.1), project_config=naming())
    first.epoch()
    saved = first.accelerator.save_state(safe_serialization=safe)
    assert not (saved / "optimizer.bin").exists()
    assert len(list((saved / "optimizer_shards").glob("*.distcp"))) == 2
    expected = first.epoch()
    second = Job(tiny_gpt2(dropout=0.1, seed=1), project_config=naming())
    second.accelerator.load_state(strict=strict)
    assert all_sharded([*second.model.parameters(), *moments(second.optimizer)])
    assert_same(second.epoch(), expected)


@on_two_ranks
def test_resumes_a_stock_checkpoint(folder):
    stock = Job(tiny_gpt2(), stock=True)
    stock.epoch()
    stock.accelerator.save_state(folder)
    expected = stock.epoch()
    ours = Job(tiny_gpt2(seed=1))
    ours.accelerator.load_state(folder)
    assert_near(ours.epoch(), expected)


@on_two_ranks
def test_restores_several_models_and_optimizers(folder):
    accelerator = lazyshard.hf.Accelerator(cpu=True)
    models = [accelerator.prepare(nn.Linear(3, width)) for width in (2, 4)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]

    def step():
        accelerator.backward(sum(model(torch.randn(3)).sum() for model in models))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return [*map(weights, models), *(m.clone() for o in optimizers for m in moments(o))]

    step()
    optimizers = accelerator.prepare(*optimizers)
    assert all_sharded(moments(optimizers[1]))
    accelerator.save_state(folder)
    expected = step()
    accelerator.load_state(folder)
    assert_same(step(), expected)


@on_two_ranks
def test_refuses_what_cannot_work(folder):
    make = lazyshard.hf.Accelerator
    for name in "fsdp_plugin", "deepspeed_plugin":
        with pytest.raises(ValueError, match=f"lazyshard: {name} is set"):
            make(cpu=True, **{name: object()})
    with (
        mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"),
        pytest.raises(ValueError, match="ACCELERATE_USE_DEEPSPEED is set"),
    ):
        make(cpu=True)
    with pytest.raises(TypeError, match="chooses the device"):
        make(cpu=True, shard_options={"device": "cpu"})
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="-1"),
        pytest.raises(ValueError, match="has 2 ranks, but accelerate sees 1.*cpu=True"),
    ):
        make()
