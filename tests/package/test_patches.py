"""These fail when a release of torch, or of PEFT, moves what the package patches or reads."""

import importlib
import inspect
import sys

import pytest
from launch import ROOT, run

from lazyshard._patches import imports
from lazyshard._patches.patch import Patch
from lazyshard._patches.table import PATCHES

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    "patch",
    [p for p in PATCHES if not p.is_of_old_releases],
    ids=lambda patch: f"{patch.module}.{patch.target}",
)
def test_its_target_is_there_and_takes_what_the_patch_passes(patch):
    if patch.module.startswith("torchao"):
        pytest.importorskip("torchao")
    target = getattr(*patch.find(importlib.import_module(patch.module)))
    if patch.parameters:
        taken = tuple(inspect.signature(target).parameters)
        assert taken[: len(patch.parameters)] == patch.parameters


def test_a_target_that_torch_has_moved_is_an_error():
    with pytest.raises(RuntimeError, match="this torch has no torch.autograd.gone"):
        Patch("torch.autograd", "gone", lambda original: original).install()


def test_the_manual_lists_them_all():
    text = (ROOT / "docs/patches.md").read_text()
    names = {patch.target.removeprefix("Tensor.") for patch in PATCHES}
    assert [name for name in names if f"`{name}`" not in text] == []


def test_one_finder_waits_for_imports_and_then_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(imports, "_watcher", type(imports._watcher)())
    monkeypatch.syspath_prepend(tmp_path)
    before, seen = list(sys.meta_path), []
    names = ["awaited_a", "awaited_b"]
    for name in names:
        (tmp_path / f"{name}.py").touch()
        imports.when_imported(name, lambda module: seen.append(module.__name__))
    assert sys.meta_path[1:] == before
    for name in names:
        importlib.import_module(name)
    assert seen == names and sys.meta_path == before


def test_nothing_else_of_torchs_is_replaced():
    """Compares every loaded module of torch, and every class in those, before and after."""
    script = """
import importlib, sys, torch, torch._dynamo
def look():
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners = [m for m in modules if type(m) is type(sys)]
    owners += [c for m in owners for c in vars(m).values() if type(c) in (type, type(torch.Tensor))]
    return {(id(o), n): v for o in owners for n, v in vars(o).items() if callable(v)}
before = look()
import lazyshard
from lazyshard._patches.table import PATCHES
lazyshard.shard(torch.nn.Linear(2, 2))
listed = [p.find(sys.modules[p.module]) for p in PATCHES if p.module in sys.modules]
listed = {(id(owner), name) for owner, name in listed}
after = look()
changed = {key for key, value in before.items() if after.get(key) is not value}
print(len(changed) > 5, [name for _, name in changed - listed])
"""
    assert run(sys.executable, "-c", script).strip() == "True []"


def test_importing_and_sharding_load_no_optional_library():
    script = """
import sys, torch, lazyshard
lazyshard.shard(torch.nn.Linear(2, 2))
optional = "bitsandbytes torchao transformers torch.distributed.tensor torch.distributed.pipelining"
print([name for name in optional.split() if name in sys.modules])
"""
    assert run(sys.executable, "-c", script).strip() == "[]"
