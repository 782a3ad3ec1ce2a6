"""Makes the parts of torch that go by a tensor's exact type take a sharded one for plain."""

from typing import Any

from lazyshard._core.tensor import ShardedTensor
from lazyshard._patches.patch import Function, Patch


def patches_for(tensor_type: type) -> list[Patch]:
    """These let make_fx trace the type, and optimizers and gradient clipping choose `foreach`."""

    def append(types: list[type]) -> list[type]:
        types.append(tensor_type)  # In place, since other modules hold the list.
        return types

    return [
        Patch("torch.fx.experimental.proxy_tensor", "HANDLED_TYPES", lambda t: (*t, tensor_type)),
        Patch("torch.optim.optimizer", "_foreach_supported_types", append),
        Patch("torch.utils._foreach_utils", "_foreach_supported_types", append),
    ]


def install_for(tensor_type: type) -> None:
    for patch in patches_for(tensor_type):
        patch.install()


def accepting(is_foreign: Function) -> Function:
    """FakeTensorMode would otherwise leave the op to the type's own `__torch_dispatch__`."""

    def check(x: Any) -> Any:
        return not isinstance(x, ShardedTensor) and is_foreign(x)

    return check
