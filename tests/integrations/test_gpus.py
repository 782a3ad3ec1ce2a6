"""The trainers on GPUs, beside the stock ones under DDP. None of them takes the simulator."""

import pytest
import torch
from parity import NARROW_TOLERANCE
from ranks import DEVICE_TRANSPORTS, accelerator

import lazyshard
from integrations import test_lightning, test_trainer
from integrations.common import (
    all_sharded,
    assert_near,
    assert_same,
    moments,
    on_two_gpus,
    tiny_gpt2,
    weights,
)

pytestmark = [
    pytest.mark.skipif(not accelerator().startswith("cuda"), reason="it needs --device cuda"),
    pytest.mark.parametrize("transport", DEVICE_TRANSPORTS),
]
NARROW = dict(rtol=NARROW_TOLERANCE, atol=2e-3)


@pytest.mark.parametrize("precision", ["", "bf16", "fp16"])
@pytest.mark.parametrize("kind", test_trainer.MODELS)
@on_two_gpus
def test_the_trainer_gives_ddps_numbers(folder, *, kind, precision):
    build, options = test_trainer.MODELS[kind], {precision: True} if precision else {}
    stock, ours = (
        test_trainer.trained(folder, build(), stock=stock, use_cpu=False, **options)
        for stock in (True, False)
    )
    assert all_sharded(ours.model.parameters()) and ours.model.device.type == "cuda"
    assert_near(*map(test_trainer.results, (ours, stock)), **NARROW if precision else {})


@on_two_gpus
def test_the_trainer_resumes_to_the_same_bits(folder):
    options = dict(use_cpu=False, bf16=True, save_strategy="steps", save_steps=2)
    whole = test_trainer.trained(folder, tiny_gpt2(dropout=0.1), **options)
    resumed = test_trainer.trained(
        folder, tiny_gpt2(0.1), resume=folder / "checkpoint-2", **options
    )
    assert_same(weights(resumed.model), weights(whole.model))
    assert_same(moments(resumed.optimizer), moments(whole.optimizer))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@on_two_gpus
def test_lightning_gives_ddps_numbers(folder, *, precision):
    from integrations import lit

    devices = min(2, torch.cuda.device_count())
    options = dict(accelerator="cuda", devices=devices, num_nodes=2 // devices, precision=precision)
    expected = test_lightning.results(lit.Model(), "ddp", **options)
    model = lit.Model()
    actual = test_lightning.results(model, lazyshard.lightning.Strategy(), **options)
    assert_near(actual, expected, check_device=False, **{} if precision == "32-true" else NARROW)
    assert all_sharded(model.parameters()) and model.gradients_sharded == {True}
