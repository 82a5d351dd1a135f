"""Writing the inert objects of `pickles` as a pickle again."""

import pickle
import struct
from collections.abc import Mapping
from typing import Any

from prunecli.checkpoint.formats.pickles import Global, Node, Verbatim


def dumps(root: Any, substitutes: Mapping[int, Node] | None = None) -> bytes:
    """Shared and cyclic objects stay so. Nodes keep their opcodes, and the rest uses protocol 2.

    `substitutes` holds, by the id of a node, what to write in its place.
    """
    out = [pickle.PROTO + b"\x02"]
    memo: dict[Any, int] = {}
    pending: list[Any] = [pickle.STOP, root]  # objects, opcodes as bytes, and _Remember marks

    def remember(key: Any) -> None:
        out.append(pickle.LONG_BINPUT + struct.pack("<I", memo.setdefault(key, len(memo))))

    while pending:
        value = pending.pop()
        value = substitutes.get(id(value), value) if substitutes else value
        key = value if type(value) in (Global, str) else id(value)
        if type(value) is bytes:
            out.append(value)
        elif type(value) is _Remember:
            remember(id(value.target))
        elif type(value) in (Node, list, tuple, Global, str, Verbatim) and key in memo:
            out.append(pickle.LONG_BINGET + struct.pack("<I", memo[key]))
        elif type(value) in (Node, list, tuple):
            pending.extend(reversed(_steps(value)))
        else:
            out.append(_literal(value))
            if type(value) in (Global, str, Verbatim):
                remember(key)
    return b"".join(out)


class _Remember:
    def __init__(self, target: Any) -> None:
        self.target = target


def _steps(value: Any) -> list[Any]:
    if type(value) is tuple:
        return [pickle.MARK, *value, pickle.TUPLE, _Remember(value)] if value else [pickle.EMPTY_TUPLE]
    if type(value) is list:
        return [pickle.EMPTY_LIST, _Remember(value), *_filled(value, pickle.APPENDS)]
    opening = [pickle.MARK] if value.opcode in (pickle.FROZENSET, pickle.OBJ) else []
    return [
        *opening,
        *value.operands,
        value.opcode,
        _Remember(value),
        *_filled(value.items, pickle.ADDITEMS if value.opcode == pickle.EMPTY_SET else pickle.APPENDS),
        *_filled(value.pairs, pickle.SETITEMS),
        *([] if value.state is None else [value.state, pickle.BUILD]),
    ]


def _filled(contents: list[Any], opcode: bytes) -> list[Any]:
    return [pickle.MARK, *contents, opcode] if contents else []


def _literal(value: Any) -> bytes:
    if type(value) is Verbatim:
        return value.data[value.start : value.stop]
    if type(value) is Global:
        if "." in value.name:  # a nested class, which only STACK_GLOBAL can name
            return _literal(value.module) + _literal(value.name) + pickle.STACK_GLOBAL
        return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
    if type(value) is str:
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    return pickle.dumps(value, protocol=2)[2:-1]
