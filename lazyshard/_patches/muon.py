"""Has each matrix of `torch.optim.Muon` orthogonalized by one rank, and not by all."""

import functools
from typing import Any

import torch
from torch import Tensor

from lazyshard import _native
from lazyshard._patches.patch import Function


def _cost_of(matrix: Tensor) -> int:
    return matrix.numel() * min(matrix.shape)


def _has_function_mode() -> bool:
    """Other than that of `set_default_device`, which concerns factories alone."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def _step_round(round_: list[tuple[Tensor, Tensor, Tensor]], settings: dict[str, Any]) -> None:
    muon: Any = torch.optim._muon
    lr, momentum = muon._to_scalar(settings["lr"]), settings["momentum"]
    updates = []
    for _, grad, buffer in round_:
        buffer.lerp_(grad, 1 - momentum)
        update = grad.lerp(buffer, momentum) if settings["nesterov"] else buffer
        updates.append(update.to(torch.bfloat16, copy=True))  # The iteration starts so too.
    if (own := _native.gather_to_workers(updates)) is not None:
        iteration = (settings[name] for name in ("ns_coefficients", "ns_steps", "eps"))
        own = muon._zeropower_via_newtonschulz(own, *iteration)
    for (parameter, *_), update in zip(round_, _native.scatter_from_workers(updates, own)):
        rate = muon._adjust_lr(lr, settings["adjust_lr_fn"], parameter.shape)
        parameter.mul_(1 - lr * settings["weight_decay"]).add_(update, alpha=-rate)


def sharing_out(step: Function) -> Function:
    @functools.wraps(step)
    def step_in_rounds(params: Any, grads: Any, muon_momentum_bufs: Any, **settings: Any) -> None:
        triples = list(zip(params, grads, muon_momentum_bufs))
        workers = 0
        if not torch.compiler.is_compiling():
            # A mode is to see the unsharded step, and bad settings are torch's to refuse.
            is_willing = (
                not torch._C._len_torch_dispatch_stack()
                and not _has_function_mode()
                and settings["ns_steps"] < 100
                and len(settings["ns_coefficients"]) == 3
                and all(t.stride() == triple[0].stride() for triple in triples for t in triple)
            )
            workers = _native.count_workers([t for triple in triples for t in triple], is_willing)
        if not workers:
            step(params, grads, muon_momentum_bufs, **settings)
            return
        triples.sort(key=lambda triple: -_cost_of(triple[0]))  # A round lasts as its largest does.
        for first in range(0, len(triples), workers):
            _step_round(triples[first : first + workers], settings)

    return step_in_rounds
