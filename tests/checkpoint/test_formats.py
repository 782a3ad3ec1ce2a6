"""What `load` reads, and how it refuses what does not fit."""

import itertools
import json
import math

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE_IDS, Net, adam, sgd
from cases.hf import TOKENS
from features import odd_specs
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

import lazyshard
from checkpoint.common import from_meta, on_first_rank, shared_folder, train_alike, values
from lazyshard._checkpoint.boxes import cut


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_make_up_their_run_in_order(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    begin, end = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    boxes = [whole[tuple(slice(a, a + n) for a, n in zip(*box))] for box in cut(shape, begin, end)]
    assert [n for box in boxes for n in box.flatten().tolist()] == list(range(begin, end))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


def convolutions():
    layers = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Conv2d(5, 2, (1, 2))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@on_ranks(3)
def test_every_format_fills_a_model_from_meta():
    plain = convolutions()
    plain(torch.randn(2, 3, 5, 5))
    state = {name: t.contiguous() for name, t in plain.state_dict().items()}
    writers = {
        "wéights.safetensors": lambda path: save_file(state, path),
        "plain.pt": lambda path: torch.save(state, path),
        "nested.pth": lambda path: torch.save({"epoch": 3, "state_dict": state}, path),
        "ddp.pt": lambda path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
    }
    with shared_folder() as folder:
        for (name, write), with_specs in itertools.product(writers.items(), [False, True]):
            on_first_rank(lambda: write(folder / name))  # noqa: B023
            model = from_meta(convolutions, specs=odd_specs(plain, 3) if with_specs else None)
            lazyshard.load(str(folder / name), model)
            assert lazyshard.stats(model).gathers == 0
            assert_close(values(model), values(plain), rtol=0, atol=0)


@on_ranks(2, ["c10d"])
def test_a_stock_optimizer_state_dict_loads():
    plain, model = Net(), lazyshard.shard(Net())
    train_alike(plain, optimizer := adam(plain), range(2))
    with shared_folder() as folder:
        state = {"model": plain.state_dict(), "optimizer": optimizer.state_dict()}
        on_first_rank(lambda: torch.save(state, folder / "all.pt"))
        lazyshard.load(folder / "all.pt", model, resumed := adam(model))
    train_alike(plain, optimizer, range(2, 4))
    train_alike(model, resumed, range(2, 4))
    assert_close(values(model), values(plain))


def gpt2():
    return GPT2LMHeadModel(GPT2Config(**TOKENS, n_embd=16, n_layer=2, n_head=2)).eval()


@on_ranks(3, ["c10d"])
def test_hugging_face_folders():
    plain = gpt2()

    def with_windows_index(path, encoding):
        plain.save_pretrained(path, max_shard_size="20KB")
        index = path / "model.safetensors.index.json"
        index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))

    writers = [
        plain.save_pretrained,
        plain.transformer.save_pretrained,  # No head, and no prefix.
        lambda path: with_windows_index(path, "utf-8-sig"),
        lambda path: with_windows_index(path, "utf-16"),
    ]
    for write in writers:
        with shared_folder() as folder:
            on_first_rank(lambda: write(folder))  # noqa: B023
            lazyshard.load(folder, model := from_meta(gpt2))
        assert model.lm_head.weight is model.transformer.wte.weight
        assert_close(model(PROBE_IDS).logits, plain(PROBE_IDS).logits)


def assert_refused(path, error, message, model=None, make_optimizer=None):
    model = lazyshard.shard(model or Net())
    optimizer = make_optimizer and make_optimizer(model)
    before = values(model)
    with pytest.raises(error, match=f"(?s)lazyshard: .*{message}.*Nothing has been changed"):
        lazyshard.load(path, model, optimizer)
    assert_close(values(model), before, rtol=0, atol=0)
    assert not (optimizer and optimizer.state)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


@on_ranks(2, ["c10d"])
def test_a_checkpoint_that_does_not_fit_is_refused_on_every_rank():
    model = lazyshard.shard(Net())
    train_alike(model, optimizer := adam(model), range(1))
    with shared_folder() as folder:
        lazyshard.save(folder / "model", model)
        lazyshard.save(path := folder / "both", model, optimizer)
        assert_refused(
            path, ValueError, r"'head.weight' is \[4, 16\] in .* but \[5, 16\]", Net(outputs=5)
        )
        assert_refused(path, ValueError, "lacks 'blocks.2.norm.weight'", Net(depth=3))
        assert_refused(path, ValueError, "has 'blocks.1.*the model does not", Net(depth=1))
        assert_refused(path, ValueError, "is not a SGD", make_optimizer=sgd)
        assert_refused(
            path,
            ValueError,
            "has 'stem.weight', and this one",
            make_optimizer=lambda m: adam(m.head),
        )
        assert_refused(folder / "model", ValueError, "no optimizers' state", make_optimizer=adam)
        own = path if dist.get_rank() == 0 else folder / "elsewhere"
        assert_refused(own, FileNotFoundError, "on rank 1: .*elsewhere does not exist")
        assert_refused(folder, FileNotFoundError, "holds no checkpoint")


@on_ranks(2, ["c10d"])
def test_a_damaged_file_is_named_on_every_rank():
    model, plain = lazyshard.shard(Net()), Net()
    second = lambda folder: next(folder.glob("__1_*.distcp"))
    damages = [
        (lambda f: truncate(second(f)), ValueError, r"__1_.*distcp is damaged or cut short"),
        (lambda f: second(f).unlink(), FileNotFoundError, r"__1_.*distcp is missing"),
        (lambda f: truncate(f / ".metadata"), ValueError, r"\.metadata is damaged"),
        (
            lambda f: (f / "lazyshard.json").write_text('{"format": 2}'),
            ValueError,
            "format 2.*Upgrade",
        ),
    ]
    with shared_folder() as folder:
        for damage, error, message in damages:
            lazyshard.save(folder, model)
            on_first_rank(lambda: damage(folder))  # noqa: B023
            assert_refused(folder, error, message)

        def write_others():
            save_file(plain.state_dict(), folder / "a.safetensors")
            torch.save(plain.state_dict(), folder / "a.pt")
            torch.save(plain, folder / "whole.pt")
            truncate(folder / "a.safetensors")
            truncate(folder / "a.pt")
            (folder / "index.json").write_text(json.dumps({"weight_map": {"w": "b.safetensors"}}))

        on_first_rank(write_others)
        assert_refused(folder / "a.safetensors", ValueError, "a.safetensors is damaged")
        assert_refused(folder / "a.pt", ValueError, "a.pt is damaged")
        assert_refused(folder / "whole.pt", ValueError, r"whole.pt is not a state dict")
        assert_refused(folder / "index.json", FileNotFoundError, "b.safetensors is missing")
