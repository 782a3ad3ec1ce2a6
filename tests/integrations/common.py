"""Runs trainers on the shared ranks as if torchrun had started them, and leaves no trace."""

import contextlib
import functools
import importlib
import inspect
import logging
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from parity import TOLERANCE
from ranks import rank_device

import lazyshard


def reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@contextlib.contextmanager
def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    variables |= dict(GROUP_RANK="0", MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="test")
    if rank_device().type == "cuda":  # Ranks that share a GPU pass for hosts.
        variables |= dict(LOCAL_RANK=str(rank_device().index))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(warnings.catch_warnings())
        stack.callback(reset_accelerate)
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        for number in signal.SIGINT, signal.SIGTERM:  # Lightning takes these over.
            stack.callback(signal.signal, number, signal.getsignal(number))
        yield


def _call(module, name, folder, options):
    with as_under_torchrun():
        getattr(importlib.import_module(module), name).body(Path(folder), **options)


def on_two_ranks(body, device="cpu"):
    """Makes a test of `body(folder)`. Its keyword-only arguments are for `parametrize`.

    Bodies import their trainer themselves, so that pytest's own process need not.
    """

    def test(world, transport="c10d", **options):
        with tempfile.TemporaryDirectory() as folder:
            arguments = body.__module__, body.__name__, folder, options
            world(2, device).run(_call, *arguments, transport=transport, seconds=180)

    names = body.__code__.co_varnames[1 : 1 + body.__code__.co_kwonlyargcount]
    names = ("world", *names) if device == "cpu" else ("world", "transport", *names)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    test.body = body
    return test


on_two_gpus = functools.partial(on_two_ranks, device="sim")


def tiny_gpt2(dropout=0.0, seed=0, vocab_size=32):
    import transformers

    torch.manual_seed(seed)
    sizes = dict(vocab_size=vocab_size, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    config = transformers.GPT2Config(
        **sizes, **rates, bos_token_id=0, eos_token_id=0, pad_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def with_lora(model, seed=0):
    import peft

    torch.manual_seed(seed)
    options = dict(r=2, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def token_rows(count, seed=0):
    return torch.randint(32, (count, 6), generator=torch.Generator().manual_seed(seed))


def weights(model):
    return {name: t.detach().clone() for name, t in model.state_dict().items()}


def all_sharded(tensors):
    tensors = list(tensors)
    return bool(tensors) and all(map(lazyshard.is_sharded, tensors))


def moments(optimizer):
    return [state["exp_avg"] for state in optimizer.state.values()]


assert_near = functools.partial(torch.testing.assert_close, rtol=TOLERANCE, atol=TOLERANCE)
assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
