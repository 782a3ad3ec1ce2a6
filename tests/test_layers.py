"""The layout that docs/architecture.md describes."""

import ast
import graphlib
import re

from launch import ROOT

LAYERS = [f"csrc/{name}" for name in ("compat", "device", "tensor", "transport", "runtime")]
LAYERS += ["dispatch", "ops"]


def sources(layer):
    return [path for path in (ROOT / layer).rglob("*") if path.suffix in (".h", ".cpp", ".cu")]


def includes(path):
    return re.findall(r'^#include [<"](.*)[>"]', path.read_text(), re.MULTILINE)


def test_no_layer_includes_one_above_it():
    upward = [
        (path.name, name)
        for index, layer in enumerate(LAYERS)
        for path in sources(layer)
        for name in includes(path)
        if name.startswith((*LAYERS[index + 1 :], "tests/", "Python.h", "pybind11"))
    ]
    assert all(map(sources, LAYERS)) and upward == []


def test_one_folder_knows_cuda():
    folders = {
        path.parent
        for layer in LAYERS
        for path in sources(layer)
        if re.search("cuda|nccl", " ".join(includes(path)), re.IGNORECASE)
    }
    assert folders == {ROOT / "csrc/device/cuda"}


def package_modules():
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "lazyshard").rglob("*.py")
    }


def test_the_package_imports_in_no_circle():
    modules, graph = package_modules(), {}
    for name, path in modules.items():
        graph[name] = set()
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module in modules:
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name].update(item if item in modules else node.module for item in inner)
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("lazyshard._torch_internals") < order.index("lazyshard._native")


def test_one_file_knows_torchs_private_names():
    pattern = r"\b(torch|dist|dcp|nn|optim)(\.\w+)*(\.| import )_[A-Za-z]"
    knowing = [n for n, path in package_modules().items() if re.search(pattern, path.read_text())]
    assert knowing == ["lazyshard._torch_internals"]
