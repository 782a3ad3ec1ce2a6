"""What the ranks run for each check. A program raises if it finds a fault."""

import contextlib
import logging.handlers
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import lazyshard
from lazyshard.check import _devices
from lazyshard.check._gpt import GPT, loss_of

STEPS = 5  # The first learns the order of the gathers, and the rest follow it.
LATE_SECONDS = 2  # CPU ranks stop waiting for it. On a device they must not.

# Of the norm. bfloat16 has 8 bits, and the order of a sum differs between DDP and lazyshard.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
_VOCAB, _CONTEXT = 101, 15  # So that some shards are uneven at any number of ranks.


class Mismatch(Exception):
    pass


class _Training:
    """A small GPT with tied embeddings, on data that differs by rank and by step."""

    def __init__(
        self, sharded: bool, dtype: torch.dtype = torch.float32, autocast: bool = False
    ) -> None:
        torch.manual_seed(0)
        self.model = GPT(4, 99, _VOCAB, _CONTEXT)
        self.model.tokens.weight = self.model.head.weight
        self.model.to(_devices.current(), dtype)
        wrap: Any = lazyshard.shard if sharded else nn.parallel.DistributedDataParallel
        self._run = wrap(self.model)
        self._autocast = torch.autocast(_devices.current().type, torch.bfloat16, autocast)
        # A large eps, or Adam would blow the last bits of a gradient near zero up to a whole step.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, eps=1e-2)
        self.losses: list[Tensor] = []

    def loss(self, model: nn.Module, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(_VOCAB, (4, _CONTEXT + 1), generator=generator).to(_devices.current())
        with self._autocast:
            return loss_of(model(ids[:, :-1]).float(), ids[:, 1:])

    def train(self, steps: range, pause: Callable[[int], None] = lambda _: None) -> "_Training":
        """`pause(step)` runs before each forward and each backward."""
        for step in steps:
            self.optimizer.zero_grad()
            pause(step)
            loss = self.loss(self._run, 1000 * dist.get_rank() + step)
            pause(step)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.losses.append(loss.detach())
        return self

    def weights(self) -> dict[str, Tensor]:
        return {f"'{name}'": _on_host(p) for name, p in self.model.named_parameters()}

    def outcome(self) -> dict[str, Tensor]:
        parameters = self.model.named_parameters()
        gradients = {f"the gradient of '{name}'": _on_host(p.grad) for name, p in parameters}
        return {"the loss": _on_host(torch.stack(self.losses)), **gradients, **self.weights()}

    @torch.no_grad()
    def evaluation(self) -> dict[str, Tensor]:
        return {"the evaluation's loss": _on_host(self.loss(self.model, 999_999)), **self.weights()}


def _on_host(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise Mismatch("a parameter got no gradient")
    return tensor.detach().to("cpu", copy=True).double()


def _compare(
    actual: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype = torch.float32
) -> float:
    """The largest relative error."""
    errors = {}
    for name, value in expected.items():
        errors[name] = float((actual[name] - value).norm() / value.norm())
        if not errors[name] <= _TOLERANCES[dtype]:
            raise Mismatch(
                f"{name} is off by {errors[name]:.1e} of its norm, where {_TOLERANCES[dtype]:.0e} "
                "is allowed"
            )
    return max(errors.values())


def _is_last_rank() -> bool:
    return dist.get_rank() == dist.get_world_size() - 1


def _transport_of(model: nn.Module) -> str:
    from lazyshard import _native  # Not above: the process that starts the ranks need not load it.

    return _native.units_of(list(model.parameters()))[1][0]


@contextlib.contextmanager
def _not_through_the_host(model: nn.Module, what: str, applies: bool) -> Iterator[None]:
    before = lazyshard.stats(model).requests
    yield
    if applies and (count := lazyshard.stats(model).requests - before):
        raise Mismatch(f"{what} made {count} requests, which go through host memory")


def choose_transport() -> Iterator[tuple[str, str]]:
    """What `auto` picks, and why."""
    records = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("lazyshard").addHandler(records)
    logging.getLogger("lazyshard").setLevel(logging.INFO)
    device = _devices.current()
    model = lazyshard.shard(nn.Linear(8, 8, device=device))
    refusals = (
        record.getMessage().partition("shared memory, since ")[2] for record in records.buffer
    )
    if (wish := os.environ.get("LAZYSHARD_TRANSPORT") or "auto") != "auto":
        reason = f"LAZYSHARD_TRANSPORT is {wish}"
    elif dist.get_world_size() == 1:
        reason = "one rank has nothing to send"
    else:
        works = "share memory" if device.type == "cpu" else "read each other's device memory"
        reason = next(filter(None, refusals), f"these ranks are on one host and can {works}")
    yield _transport_of(model), reason


def train(dtype: torch.dtype, autocast: bool) -> Iterator[float]:
    expected = _Training(False, dtype, autocast).train(range(STEPS)).outcome()
    actual = _Training(True, dtype, autocast).train(range(STEPS)).outcome()
    yield _compare(actual, expected, torch.bfloat16 if autocast else dtype)


def read_alone() -> Iterator[float]:
    """The last rank evaluates and reads every weight, while the others are in an all_reduce."""
    outcomes = []
    for sharded in False, True:
        training, read = _Training(sharded).train(range(STEPS - 1)), {}
        if _is_last_rank():
            time.sleep(0.5)
            is_peer = sharded and _transport_of(training.model) == "peer"
            with _not_through_the_host(training.model, "a lone read", is_peer):
                values = training.evaluation()
            read = {f"{name}, read alone,": value for name, value in values.items()}
        meeting = torch.ones(1, device=_devices.current())
        dist.all_reduce(meeting)
        meeting.item()
        outcomes.append(read | training.train(range(STEPS - 1, STEPS)).outcome())
    yield _compare(outcomes[1], outcomes[0])


def come_late() -> Iterator[float]:
    def pause(step: int) -> None:
        time.sleep(LATE_SECONDS if step == STEPS - 2 and _is_last_rank() else 0)

    expected = _Training(False).train(range(STEPS)).outcome()
    training = _Training(True)
    with _not_through_the_host(training.model, "training", _devices.current().type != "cpu"):
        training.train(range(STEPS), pause)
    yield _compare(training.outcome(), expected)


def fall_back() -> Iterator[float]:
    """What jobs across hosts use, whatever `auto` picks on this one."""
    os.environ["LAZYSHARD_TRANSPORT"] = "c10d"
    yield max(*train(torch.float32, False), *read_alone(), *come_late())


def resume(folder: str) -> Iterator[float]:
    """A new model and optimizer go on from a checkpoint as DDP does without one."""
    expected = _Training(False).train(range(STEPS)).outcome()
    first, second = _Training(True).train(range(2)), _Training(True)
    lazyshard.save(folder, first.model, first.optimizer)
    lazyshard.load(folder, second.model, second.optimizer)
    second.losses = first.losses
    yield _compare(second.train(range(2, STEPS)).outcome(), expected)


def lose_a_rank() -> Iterator[float]:
    """The last rank dies between two steps. The others yield the seconds until their error."""
    training = _Training(True).train(range(2))
    _devices.synchronize()
    dist.all_reduce(torch.zeros(1))  # So that the death cannot fall in a slower rank's last step.
    yield 0
    if _is_last_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    try:
        training.train(range(2, STEPS))
    except dist.DistError as error:
        if f"rank {dist.get_world_size() - 1} " not in str(error):
            raise Mismatch(f"the error does not name the dead rank: {error}") from error
        yield time.monotonic() - start
    raise Mismatch("training went on without the dead rank")


def leave_work_behind() -> Iterator[None]:
    """Ends with a prefetch in flight and a write that the ranks have not met over."""
    training = _Training(True).train(range(2))
    with torch.no_grad():
        training.model.tokens(torch.zeros(1, dtype=torch.long, device=_devices.current()))
        training.model.norm.bias.zero_()
    yield
