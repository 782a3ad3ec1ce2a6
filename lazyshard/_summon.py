"""`summon_full_params`."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lazyshard import _groups, _native, _options, _torch_internals
from lazyshard._scopes import scope_over
from lazyshard._tensor import ShardedTensor, full_tensor, is_sharded, mark_plain, mark_sharded

_depth = 0


def check_nothing_summoned() -> None:
    if _depth:
        raise RuntimeError(
            f"lazyshard: rank {_groups.job_rank()} called backward() inside summon_full_params, "
            "where gradients cannot be averaged. Call it outside, or use torch.autograd.grad."
        )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


class _Loan:
    """One tensor, which holds a whole copy of itself for a while."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.original = tensor.data  # Writes to it leave the tensor's version alone.
        self.value = self.original
        self.was_marked = isinstance(tensor, ShardedTensor) and isinstance(tensor, nn.Parameter)
        self.version = _torch_internals.version_of(tensor)
        self.is_tie = False
        self.counted = 0  # Bytes, as gathered.

    def start(self, copies: dict[object, torch.Tensor], to_cpu: bool) -> None:
        original = self.original
        key = _torch_internals.storage_id(original), original.storage_offset()
        self.is_tie = key in copies and copies[key].numel() == original.numel() > 0
        if self.is_tie:
            whole = copies[key].as_strided(original.shape, original.stride())
        else:
            whole = copies[key] = full_tensor(original).to("cpu" if to_cpu else original.device)
            if is_sharded(original) and whole.device == original.device:
                self.counted = whole.nbytes
                _native.call("_count_gathered", original, self.counted)
        _native.call("_lend", self.tensor, whole)
        if self.was_marked:
            mark_plain(self.tensor)

    def end(self) -> None:
        self.value = self.tensor.data
        _native.call("_lend", self.tensor, self.original)
        if self.counted:
            _native.call("_count_gathered", self.original, -self.counted)
        if self.was_marked:
            assert isinstance(self.tensor, nn.Parameter)
            mark_sharded(self.tensor)

    def is_reshaped(self) -> bool:
        return (self.value.shape, self.value.dtype) != (self.original.shape, self.original.dtype)

    def is_edited(self) -> bool:
        """Raw pointers and `.data` leave no trace but the values."""
        if self.value is self.original or (self.is_tie and not self.is_reshaped()):
            return False
        return (
            self.is_reshaped()
            or _torch_internals.version_of(self.tensor) != self.version
            or not _bits(full_tensor(self.original).to(self.value.device)).equal(_bits(self.value))
        )

    def write(self) -> None:
        value = self.value.to(self.original.device)
        if self.is_reshaped():
            self.tensor.data = value
        else:
            self.original.copy_(value)


def _write_from_first(loans: list[_Loan], edited: list[_Loan]) -> None:
    """Collective. Only the first rank has had the tensors whole."""
    anchor = next(loan.original for loan in loans if is_sharded(loan.original))
    reshaped = next((loan.name for loan in edited if loan.is_reshaped()), "")
    places = " ".join(str(loans.index(loan)) for loan in edited if is_sharded(loan.original))
    verdict = _native.call(
        "_first_text", anchor, "the end of summon_full_params", reshaped or places
    )
    if verdict.startswith(("'", "the")):
        raise RuntimeError(
            f"lazyshard: {verdict} changed its shape or dtype under rank0_only, so no edit was "
            "kept. Make that change on every rank."
        )
    with scope_over([loan.original for loan in loans]):
        for place in map(int, verdict.split()):
            _native.call("_write_from_first", loans[place].original, loans[place].value)
    for loan in edited:
        if not is_sharded(loan.original):
            loan.write()


def _keep_new_gradient(parameter: torch.Tensor, before: torch.Tensor | None) -> None:
    """One that was assigned inside goes where the old one was."""
    new = parameter.grad
    if new is not None and new is not before:
        new = new.to(parameter.device)
        fits = before is not None and is_sharded(before) and before.shape == new.shape
        parameter.grad = before.copy_(new) if before is not None and fits else new


@contextlib.contextmanager
def summon_full_params(
    module: nn.Module,
    *,
    recurse: bool = True,
    writeback: bool = True,
    rank0_only: bool = False,
    offload_to_cpu: bool = False,
    with_grads: bool = False,
) -> Iterator[None]:
    """Makes the parameters whole, plain tensors for a while. Raw pointers work inside.

    Args:
        module: A sharded model, or any part of one.
        recurse: Whether the parameters of submodules count.
        writeback: Whether edits are kept. They are writes, so every rank must make the same.
            If the body raises, they are discarded.
        rank0_only: Only the group's first rank gets whole tensors, and its edits go to all. With
            `writeback`, every rank must enter; otherwise any rank may alone.
        offload_to_cpu: Whether the whole tensors are on the host.
        with_grads: Whether the gradients are whole too.
    """
    global _depth
    _options.check_module("summon_full_params", module)
    parameters = dict(module.named_parameters(recurse=recurse))
    grads = {name: p.grad for name, p in parameters.items() if with_grads}
    anchor = next((p for p in parameters.values() if is_sharded(p)), None)
    from_first = rank0_only and anchor is not None
    takes_part = not from_first or _native.call("_is_first_rank", anchor)
    with _torch_internals.Unobserved():
        loans = [
            _Loan(f"'{name}'", p) for name, p in parameters.items() if not nn.parameter.is_lazy(p)
        ]
        loans += [_Loan(f"the gradient of '{n}'", g) for n, g in grads.items() if g is not None]
    started: list[_Loan] = []
    keep = False
    _depth += 1
    try:
        with _torch_internals.Unobserved():
            copies: dict[object, torch.Tensor] = {}
            for loan in loans if takes_part else ():
                is_dense = loan.original.layout == torch.strided
                if is_dense and (is_sharded(loan.original) or offload_to_cpu or not writeback):
                    loan.start(copies, offload_to_cpu)
                    started.append(loan)
            del copies
        yield
        keep = writeback
    finally:
        _depth -= 1
        with _torch_internals.Unobserved(), torch.no_grad():
            for loan in started:
                loan.end()
            edited = [loan for loan in started if keep and loan.is_edited()]
            if from_first and writeback:
                _write_from_first(loans, edited)
            else:
                for loan in edited:
                    loan.write()
            for loan in () if keep else started:
                _torch_internals.set_version(loan.tensor, loan.version)
            for name, before in grads.items():
                if keep and not from_first:
                    _keep_new_gradient(parameters[name], before)
                elif parameters[name].grad is not before:
                    parameters[name].grad = before
