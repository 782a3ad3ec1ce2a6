"""A load is all or nothing, or says what it changed."""

import json
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases.common import PROBE, Net, adam
from ranks import on_ranks
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import lazyshard
from checkpoint.common import from_meta, on_first_rank, shared_folder, train_alike, values
from lazyshard._checkpoint.boxes import Box


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


@on_ranks(2, ["shm"])
def test_a_flipped_bit_anywhere_is_found_before_anything_changes():
    model, rng = lazyshard.shard(Net(depth=0)), random.Random(0)
    train_alike(model, optimizer := adam(model), range(1))
    with shared_folder() as folder:
        lazyshard.save(folder, model, optimizer)
        train_alike(model, optimizer, range(1))
        before = values(model)
        files = [*sorted(folder.glob("*.distcp")), folder / ".metadata"]
        for file in files * 8:
            bit = rng.randrange(8 * file.stat().st_size)
            on_first_rank(lambda: flip(file, bit))  # noqa: B023
            with pytest.raises(
                (ValueError, OSError), match="lazyshard: .*Nothing has been changed"
            ):
                lazyshard.load(folder, model, optimizer)
            on_first_rank(lambda: flip(file, bit))  # noqa: B023
            assert_close(values(model), before, rtol=0, atol=0)
        lazyshard.save(folder, model)
        (checksums,) = folder.glob("checksums.*")
        on_first_rank(checksums.unlink)
        lazyshard.load(folder, model)


DAMAGE = [
    lambda file: os.truncate(file, 2 << 30),
    lambda file: file.write_text("[" * 20_000),
    lambda file: file.write_text(
        json.dumps({"format": "9" * 30_000, "weight_map": {"a": "b" * 30_000}})
    ),
]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["lazyshard.json", ".metadata", "model.safetensors.index.json"])
def test_a_malformed_or_oversized_index_is_refused_in_few_words(tmp_path, name, damage):
    model = nn.Linear(2, 2)
    if "safetensors" not in name:
        lazyshard.save(tmp_path, model)
    (tmp_path / name).touch()
    damage(tmp_path / name)
    with pytest.raises((ValueError, OSError), match="Nothing has been changed") as caught:
        lazyshard.load(tmp_path, model)
    assert tmp_path.name in str(caught.value) and len(str(caught.value)) < 1000


@on_ranks(2, ["shm"])
def test_ranks_may_load_copies_of_a_checkpoint_but_not_different_ones():
    model, source, rank = lazyshard.shard(Net(depth=0)), Net(depth=0), dist.get_rank()
    load_with_dcp = lambda path, model: dcp.load(
        model.state_dict(), checkpoint_id=path, no_dist=True
    )
    save_with_dcp = lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True)
    for name, save, load in [
        ("a.pt", torch.save, lazyshard.load),
        ("a.safetensors", save_file, lazyshard.load),
        ("a", save_with_dcp, lazyshard.load),
        ("a", save_with_dcp, load_with_dcp),
    ]:
        with shared_folder() as folder:
            nn.init.normal_(source.stem.weight)
            save(source.state_dict(), folder / f"{rank}{name}")
            load(folder / f"{rank}{name}", model)
            assert_close(before := values(model), values(source))
            other = source.state_dict() | {"head.bias": torch.tensor([0, 0, 0, float(rank)])}
            save(other, folder / f"other {rank}{name}")
            with pytest.raises(ValueError, match="ranks 0 and 1 .* differ in 'head.bias'"):
                load(folder / f"other {rank}{name}", model)
            assert_close(values(model), before)


@on_ranks(2, ["shm"])
def test_a_load_that_fails_midway_names_what_it_changed():
    model, source, writes = lazyshard.shard(Net(depth=0)), Net(depth=0), []
    before = values(model)

    def fail_at_the_third(box, to_write=Box.to_write):
        writes.append(box.owner)
        if len(set(writes)) == 3:
            raise OSError("the disk has gone")
        return to_write(box)

    with shared_folder() as folder:
        on_first_rank(lambda: torch.save(source.state_dict(), folder / "a.pt"))
        message = "the disk has gone. It had begun to overwrite 'stem.weight', 'stem.bias'. Those"
        with (
            mock.patch.object(Box, "to_write", fail_at_the_third),
            pytest.raises(OSError, match=message),
        ):
            lazyshard.load(folder / "a.pt", model)
        with pytest.raises(RuntimeError, match="'stem.bias', which a load that failed"):
            model(PROBE)
        assert_close(values(model.head), before[2:])
        lazyshard.load(folder / "a.pt", model)
    assert_close(values(model), values(source))


@on_ranks(2, ["shm"])
def test_dcp_fills_only_what_it_has_read():
    model, stem = from_meta(lambda: Net(depth=0)), nn.ModuleDict({"stem": Net().stem})
    with shared_folder() as folder:
        with pytest.raises(dcp.CheckpointException):
            dcp.load(model.state_dict(), checkpoint_id=folder)
        with pytest.raises(RuntimeError, match="'stem.bias'.* has never been filled"):
            model(PROBE)
        dcp.save(stem.state_dict(), checkpoint_id=folder)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(model.state_dict(), checkpoint_id=folder, planner=planner)
    assert_close(values(model.stem), values(stem))
    with pytest.raises(RuntimeError, match="'head.bias'.* has never been filled"):
        model(PROBE)
