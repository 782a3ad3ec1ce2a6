"""PyTorch's own samples of ops (op_db) and modules (module_db), sharded against plain.

Each function runs on every rank and returns one verdict for each entry and form: "match", "raises"
or "wrong", with a detail. `tools/conformance` runs them all; the tests run a seeded subset.
"""

import copy
import itertools
import random
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

import lazyshard

UNINITIALIZED = (
    "empty",
    "new_empty",
    "resize_",
    "resize_as_",
)  # Only their shapes can be compared.


def _choose(entries, share, seed):
    low, high = share
    return [one for one in entries if low <= random.Random(f"{seed} {one[0]}").random() < high]


def _comparable(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    return lazyshard.full_tensor(value) if lazyshard.is_sharded(value) else value


def _compare(actual, expected, values=True):
    actual, expected = (
        [
            x if isinstance(x, torch.Tensor | int | float | complex) else repr(x)
            for x in map(_comparable, tree_leaves(side))
        ]
        for side in (actual, expected)
    )
    try:
        for got, want in zip(actual, expected, strict=True):
            if isinstance(want, str) or not (values or isinstance(want, torch.Tensor)):
                assert got == want
            elif values:
                torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-5)
            else:
                assert got.shape == want.shape
    except (AssertionError, ValueError) as error:
        return "wrong", " ".join(str(error).split())[:200]
    return "match", ""


def _worst(verdicts):
    return max(verdicts, key=lambda verdict: ["match", "raises", "wrong"].index(verdict[0]))


def _is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _shard_alone(flats):
    return [lazyshard.shard_tensor(flat) for flat in flats]


class _ShardAsModel:
    """The next reads find the tensors in units, by a plan that the ranks have learned."""

    def __init__(self):
        self.model, self.before, self.was_planned = None, 0, []

    def __call__(self, flats):
        if self.model is not None:
            self.was_planned.append(lazyshard.stats(self.model).planned_gathers > self.before)
        self.model = torch.nn.ParameterList(torch.nn.Parameter(flat, False) for flat in flats)
        for parameter in lazyshard.shard(self.model):
            parameter.clone()
        with lazyshard.collective():  # Its fence makes those reads the plan.
            for parameter in self.model:
                parameter.mul_(1)  # What they left in the cache is now outdated.
        self.before = lazyshard.stats(self.model).planned_gathers
        return list(self.model)


def _rebuild(tree, shard):
    """A copy in which float tensors keep their strides, offsets and aliasing."""

    def key_of(value):
        return value.untyped_storage()._cdata, value.dtype

    copies = {
        key_of(value): torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).clone()
        for value in filter(_is_dense, tree_leaves(tree))
    }
    floats = [key for key, flat in copies.items() if flat.is_floating_point()]
    if shard and floats:
        copies.update(zip(floats, shard([copies[key] for key in floats]), strict=True))

    def rebuild(value):
        if not _is_dense(value):
            return value.clone() if isinstance(value, torch.Tensor) else value
        view = copies[key_of(value)].as_strided(value.shape, value.stride(), value.storage_offset())
        return view.conj() if value.is_conj() else view

    return tree_map(rebuild, tree)


def _check_sample(op, function, sample, in_scope, shard):
    def run(sharded):
        first, args, kwargs = operands = _rebuild(
            (sample.input, sample.args, sample.kwargs), sharded and shard
        )
        torch.manual_seed(0)
        if sharded and in_scope:
            with lazyshard.collective():
                return function(first, *args, **kwargs), operands
        return function(first, *args, **kwargs), operands

    try:
        expected = run(False)
    except Exception:
        return None  # For example an in-place form whose result would be broadcast.
    try:
        return _compare(run(True), expected, not op.name.startswith(UNINITIALIZED))
    except Exception as error:
        return "raises", f"{type(error).__name__}: {error}"[:200]


def check_ops(share, samples_each, seed=0, shard=_shard_alone):
    from torch.testing._internal import common_methods_invocations as db

    warnings.simplefilter("ignore")
    report = {}
    for name, op in _choose([(op.full_name, op) for op in db.op_db], share, seed):
        if torch.float32 not in op.supported_dtypes("cpu"):
            continue
        forms = {
            "": (op.op, False),
            " in place": (op.inplace_variant, False),
        }
        if shard is _shard_alone:  # A scope has no plan.
            forms[" in a scope"] = op.op, True
        for form, (function, in_scope) in forms.items():
            torch.manual_seed(0)
            samples = itertools.islice(
                op.sample_inputs("cpu", torch.float32), samples_each if function else 0
            )
            verdicts = [_check_sample(op, function, sample, in_scope, shard) for sample in samples]
            if verdicts := [verdict for verdict in verdicts if verdict]:
                report[name + form] = (*_worst(verdicts), [verdict for verdict, _ in verdicts])
        dist.barrier()
    return report


def check_ops_on_units(share, samples_each, seed=0):
    shard = _ShardAsModel()
    report = check_ops(share, samples_each, seed, shard)
    assert sum(shard.was_planned) > len(shard.was_planned) / 2
    return report


def _check_module(info, sample, training):
    torch.manual_seed(0)
    constructor = sample.constructor_input
    plain = info.module_cls(*constructor.args, **constructor.kwargs).train(training)

    def run(sharded):
        module = copy.deepcopy(plain)
        if sharded:
            lazyshard.shard(module)
        given = sample.forward_input
        args, kwargs = _rebuild((given.args, given.kwargs), sharded and _shard_alone)
        inputs = [x.requires_grad_() for x in args if _is_dense(x) and x.is_floating_point()]
        torch.manual_seed(0)
        with torch.no_grad():
            inferred = module(*args, **kwargs)
        outputs = module(*args, **kwargs)
        terms = [y.sin().sum() for y in tree_leaves(outputs) if _is_dense(y) and y.requires_grad]
        if terms:
            sum(terms).backward()
        return (
            inferred,
            outputs,
            [t.grad for t in (*inputs, *module.parameters())],
            [*module.buffers()],
        )

    try:
        expected = run(False)
    except Exception:
        return None
    try:
        return _compare(run(True), expected)
    except Exception as error:
        return "raises", f"{type(error).__name__}: {error}"[:200]


def check_modules(share, samples_each, seed=0):
    from torch.testing._internal.common_modules import module_db

    warnings.simplefilter("ignore")
    report = {}
    for name, info in _choose([(info.name, info) for info in module_db], share, seed):
        for training in True, False:
            torch.manual_seed(0)
            samples = info.module_inputs_func(info, "cpu", torch.float32, False, training)
            samples = [sample for sample in samples if sample.forward_input is not None]
            verdicts = [_check_module(info, sample, training) for sample in samples[:samples_each]]
            if verdicts := [verdict for verdict in verdicts if verdict]:
                report[name + ("" if training else " in eval")] = (
                    *_worst(verdicts),
                    [v for v, _ in verdicts],
                )
    return report
