"""A module's `_extra_state` to and from the inert objects of a pickle. Nothing here runs any of it."""

import pickle
from collections.abc import Callable
from typing import Any

from prunecli.checkpoint.formats import pickle_writer, pickles
from prunecli.checkpoint.formats.pickles import Node, walk
from prunecli.checkpoint.table import Extra
from prunecli.checkpoint.tensor import Tensor

KEY = "_extra_state"


def is_extra(key: str) -> bool:
    return key.rpartition(".")[2] == KEY


def from_node(value: Any, as_tensor: Callable[[Any], Tensor | str | None], entry: tuple[Node, str]) -> Extra:
    found = {id(node): tensor for node in walk(value) if isinstance(tensor := as_tensor(node), Tensor)}
    references = {key: Node(pickle.BINPERSID, (index,)) for index, key in enumerate(found)}
    return Extra(pickle_writer.dumps(value, references), tuple(found.values()), entry)


def to_node(extra: Extra, node_of: Callable[[Tensor], Node]) -> Any:
    value = pickles.parse(extra.pickled, 0, len(extra.pickled))[0]
    for node in [node for node in walk(value) if type(node) is Node and node.opcode == pickle.BINPERSID]:
        tensor = node_of(extra.tensors[node.operands[0]])
        node.opcode, node.operands = tensor.opcode, tensor.operands
    return value
