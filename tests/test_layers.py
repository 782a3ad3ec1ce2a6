"""The layout that docs/architecture.md describes."""

import ast
import graphlib
import re

from launch import ROOT

# Each folder, and what it may include. It may also include what those may.
NATIVE = {
    "csrc/include": [],
    "csrc/util": [],
    "csrc/process": [],
    "csrc/compat": [],
    "csrc/device": ["csrc/compat", "csrc/util"],
    "csrc/tensor": ["csrc/device"],
    "csrc/control": ["csrc/device", "csrc/process"],
    "csrc/store": ["csrc/tensor", "csrc/control"],
    "csrc/transport": ["csrc/store"],
    "csrc/runtime": ["csrc/transport", "csrc/include"],
    "dispatch": ["csrc/runtime"],
    "ops": ["dispatch"],
}
# From the bottom up.
PACKAGE = ["_library", "_compat", "_native", "_core", "_module", "_checkpoint", "_patches", "_api"]
PACKAGE += [
    "_ddp",
    "_trainers",
    "hf",
    "lightning",
    "_launcher",
    "build",
    "check",
    "__init__",
    "__main__",
]


def sources(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return [path.relative_to(ROOT) for path in paths if path.suffix in (".h", ".cpp", ".cu")]


ENGINE = sources("csrc", "dispatch", "ops")


def includes(path):
    names = re.findall(r'^#include [<"](.*)[>"]', (ROOT / path).read_text(), re.MULTILINE)
    public = {"lazyshard/options.h": "csrc/include/", "lazyshard/lazyshard.h": "ops/include/"}
    return [public.get(name, "") + name for name in names]


def layer_of(path):
    parts = str(path).split("/")
    return "/".join(parts[:2]) if parts[0] == "csrc" else parts[0]


def allowed(layer):
    return {layer}.union(*map(allowed, NATIVE[layer]))


def own_includes(path):
    return [name for name in includes(path) if (ROOT / name).is_file()]


def test_every_folder_has_its_place():
    assert set(map(layer_of, ENGINE)) == set(NATIVE)
    assert {path.parts[1].removesuffix(".py") for path in MODULES.values()} == set(PACKAGE)


def test_includes_go_one_way():
    assert [
        (str(path), name)
        for path in ENGINE
        for name in own_includes(path)
        if layer_of(name) not in allowed(layer_of(path))
    ] == []
    assert [path for path in ENGINE if re.search("Python.h|pybind11", str(includes(path)))] == []


def test_handlers_see_no_channel_store_or_transport():
    seen, todo = set(), list(map(str, sources("dispatch")))
    while todo:
        seen.add(path := todo.pop())
        todo += set(own_includes(path)) - seen
    assert "csrc/runtime/context.h" in seen
    assert {"csrc/control", "csrc/store", "csrc/transport"}.isdisjoint(map(layer_of, seen))


def test_only_the_factory_names_a_transport():
    naming = {
        str(path)
        for path in ENGINE
        for name in own_includes(path)
        if re.match(r"csrc/transport/\w+/", name) and name.rpartition("/")[0] != str(path.parent)
    }
    assert naming == {"csrc/transport/factory.cpp"}


def test_one_folder_knows_cuda():
    knowing = [p for p in ENGINE if re.search("cuda|nccl", str(includes(p)), re.IGNORECASE)]
    assert {str(path.parent) for path in knowing} == {"csrc/device/cuda"}


def test_one_folder_knows_torchs_private_cpp_names():
    private = r"(?<!ops/)(\.|->|::)_(?!version\(|sparse_coo)[a-z]\w*\(|autograd::impl::|_hooks_\b"
    private += r"|AccumulateGrad::|graph_task|TORCH_VERSION_M|custom_data_ptr"
    knowing = [path for path in ENGINE if re.search(private, (ROOT / path).read_text())]
    assert set(map(layer_of, knowing)) == {"csrc/compat"}


MODULES = {
    ".".join(path.with_suffix("").parts).removesuffix(".__init__"): path
    for path in (path.relative_to(ROOT) for path in (ROOT / "lazyshard").rglob("*.py"))
}


def nodes_of(module):
    return ast.parse((ROOT / MODULES[module]).read_text())


def test_imports_go_one_way():
    graph = {name: set() for name in MODULES}
    for name in MODULES:
        for node in nodes_of(name).body:
            if isinstance(node, ast.ImportFrom) and node.module in MODULES:
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name].update(item if item in MODULES else node.module for item in inner)
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a circle.
    height = {n: PACKAGE.index(p.parts[1].removesuffix(".py")) for n, p in MODULES.items()}
    assert [(a, b) for a in graph for b in graph[a] if height[b] > height[a]] == []


def test_only_compat_and_the_patches_know_torchs_private_python_names():
    pattern = r"\b(torch|dist|dcp|nn|optim)(\.\w+)*(\.| import )_[A-Za-z]"
    knowing = [path for path in MODULES.values() if re.search(pattern, (ROOT / path).read_text())]
    assert {path.parts[1] for path in knowing} == {"_compat.py", "_patches"}
