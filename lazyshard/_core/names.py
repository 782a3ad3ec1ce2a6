"""Parameter names, less what wrappers add to them."""

from collections.abc import Iterable

from lazyshard._compat import WRAPPER_ATTRIBUTES

_DATA_PARALLEL = "module."


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES)


def canonical(names: Iterable[str]) -> dict[str, str]:
    """Each name as the bare model has it. `module.` is a wrapper's only if all names have it."""
    found = {name: unwrapped(name) for name in names}
    while found and all(name.startswith(_DATA_PARALLEL) for name in found.values()):
        found = {key: name.removeprefix(_DATA_PARALLEL) for key, name in found.items()}
    return found
