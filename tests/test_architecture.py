import ast
import inspect
import typing

import pytest
from oracles import ROOT

import prunecli
from prunecli.config.schema import COMMANDS, flags_of

# A module may import only from its own entry and those after it.
LAYERS = (
    "__main__ cli __init__ commands search deploy permutation slimming calibrate training budget graph data "
    "reporting models sparsity job checkpoint config results pattern globs usercode progress workers errors"
).split()


def imports_of(path):
    nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
    return {node.module for node in nodes if node.module.startswith("prunecli.")}


def test_imports_point_down():
    for path in (ROOT / "prunecli").rglob("*.py"):
        own = path.relative_to(ROOT / "prunecli").parts[0].removesuffix(".py")
        for module in imports_of(path):
            assert LAYERS.index(module.split(".")[1]) >= LAYERS.index(own), f"{path} imports {module}"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_a_typed_keyword(command):
    *named, rest = list(inspect.signature(getattr(prunecli, command)).parameters.values())[1:]
    typed = {parameter.name for parameter in named} | typing.get_args(rest.annotation)[0].__annotations__.keys()
    assert typed - {"example_inputs", "pictures"} == {name for group in COMMANDS[command] for name in flags_of(group)}
    with pytest.raises(TypeError, match="patterns"):
        getattr(prunecli, command)("model.pt", patterns={})
