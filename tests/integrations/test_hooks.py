"""What the integrations need of their libraries, and what they say when one is missing."""

import importlib
import inspect
import sys
from unittest import mock

import pytest

import lazyshard
from integrations.common import on_two_ranks


@on_two_ranks
def test_the_private_trainer_methods_are_still_there(folder):
    import transformers

    private = {name for name, item in vars(lazyshard.hf.Trainer).items() if callable(item)}
    private -= {"__init__"}
    assert private == {
        "create_accelerator_and_postprocess",
        "_move_model_to_device",
        "_save_optimizer_and_scheduler",
        "_load_optimizer_and_scheduler",
    }
    for name in private:
        ours, stock = (getattr(cls, name) for cls in (lazyshard.hf.Trainer, transformers.Trainer))
        assert [*inspect.signature(ours).parameters] == [*inspect.signature(stock).parameters]


@pytest.mark.parametrize(
    "missing, extra, name",
    [
        ("accelerate", "hf", "Accelerator"),
        ("transformers", "hf", "Trainer"),
        ("lightning", "lightning", "Strategy"),
    ],
)
def test_a_missing_package_names_the_extra(missing, extra, name):
    importlib.import_module("lazyshard._trainers.sharding")
    gone = missing, "lazyshard.lightning", "lazyshard.hf._accelerator", "lazyshard.hf._trainer"
    with mock.patch.dict(sys.modules):
        for module in [module for module in sys.modules if module.startswith(gone)]:
            del sys.modules[module]
        sys.modules[missing] = None
        with pytest.raises(ImportError, match=rf"pip install lazyshard\[{extra}\]"):
            getattr(importlib.import_module(f"lazyshard.{extra}"), name)
