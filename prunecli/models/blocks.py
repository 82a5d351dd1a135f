"""Dividing a model into the blocks that it repeats, by its structure alone."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """By path, the largest modules with no stack of blocks inside. A plain chain of layers is one block."""
    found = {id(block): (path, block) for path, block in reversed(list(_blocks("", module)))}
    return dict(reversed(found.values()))


def _blocks(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    is_callable = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_callable and not any(_is_stack(name, inner) for name, inner in module.named_modules()):
        yield from [(path, module)] if _matrices(module) else []
        return
    for name, child in module.named_children():
        yield from _blocks(f"{path}.{name}".lstrip("."), child)


def _is_stack(path: str, module: nn.Module) -> bool:
    """Experts are parts of their block: each sees only some of the tokens."""
    return (
        isinstance(module, _CONTAINERS)
        and "expert" not in path
        and sum(_matrices(m) > 1 for m in module.children()) > 1
    )


def _matrices(module: nn.Module) -> int:
    return sum(parameter.ndim > 1 for parameter in module.parameters())


def within(block: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if not block or name.startswith(f"{block}.")]


def own_matrices(module: nn.Module) -> dict[str, list[str]]:
    """For each block of several layers, the weight matrices that nothing else shares."""
    owners = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    return {
        path: [name for name, p in block.named_parameters(path) if p.ndim > 1 and owners[id(p)] == 1]
        for path, block in find_blocks(module).items()
        if path and _matrices(block) > 1
    }
