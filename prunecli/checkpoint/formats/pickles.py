"""A pickle as inert data: nothing in it is imported, called or hashed.

The standard library's unpickler cannot be bounded: a damaged memo index or length allocates
gigabytes, and a deep or shared tuple used as a key overflows the C stack or never finishes hashing.
"""

import mmap
import pickle
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from prunecli.errors import DamagedError, InputError

MEMORY_LIMIT = 320 << 20
_INLINE_LIMIT = 1 << 12


@dataclass(eq=False, slots=True)
class Node:
    """An object, kept as the opcode that makes it, that opcode's operands, and what is then put in it."""

    opcode: bytes
    operands: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)  # of a list or set subclass
    pairs: list[Any] = field(default_factory=list)  # of a dict: key, value, key, value...
    state: Any = None


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


class Verbatim(NamedTuple):
    """A literal that is left in the file, opcode included, because it is large or has no meaning here."""

    data: bytes | mmap.mmap
    start: int
    stop: int


_LENGTHS = {size: struct.Struct(code) for size, code in ((1, "<B"), (4, "<I"), (8, "<Q"))}
# Opcodes followed by a length of this many bytes and then that much data.
_SIZED = {
    **dict.fromkeys(pickle.SHORT_BINUNICODE + pickle.SHORT_BINSTRING, 1),
    **dict.fromkeys(pickle.SHORT_BINBYTES + pickle.LONG1, 1),
    **dict.fromkeys(pickle.BINUNICODE + pickle.BINSTRING + pickle.BINBYTES + pickle.LONG4, 4),
    **dict.fromkeys(pickle.BINUNICODE8 + pickle.BINBYTES8 + pickle.BYTEARRAY8, 8),
}
_TEXT = frozenset(pickle.SHORT_BINUNICODE + pickle.BINUNICODE + pickle.SHORT_BINSTRING + pickle.BINSTRING)
_NUMBERS = {
    pickle.BININT2[0]: struct.Struct("<H"),
    pickle.BININT[0]: struct.Struct("<i"),
    pickle.BINFLOAT[0]: struct.Struct(">d"),
}
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}
# Opcodes that make a Node of this many operands.
_MAKERS = {
    **dict.fromkeys(pickle.EMPTY_DICT + pickle.EMPTY_SET, 0),
    pickle.BINPERSID[0]: 1,
    **dict.fromkeys(pickle.REDUCE + pickle.NEWOBJ, 2),
    pickle.NEWOBJ_EX[0]: 3,
}
_SHORT_TUPLES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_FILLERS = frozenset(pickle.APPEND + pickle.APPENDS + pickle.SETITEM + pickle.SETITEMS + pickle.ADDITEMS)
_OPCODES = [bytes([code]) for code in range(256)]
_LONG_BINPUT, _BINPUT, _MEMOIZE = pickle.LONG_BINPUT + pickle.BINPUT + pickle.MEMOIZE
_LONG_BINGET, _BINGET, _BININT1 = pickle.LONG_BINGET + pickle.BINGET + pickle.BININT1
_MARK, _TUPLE = pickle.MARK + pickle.TUPLE


def parse(data: bytes | mmap.mmap, start: int, stop: int) -> tuple[Any, int]:
    """The object whose pickle begins at `start`, and the position after it."""
    try:
        value, end = _interpret(data, start)
    except (IndexError, KeyError, ValueError, TypeError, AttributeError, struct.error) as error:
        raise DamagedError("its pickle is truncated or malformed") from error
    if end > stop:
        raise DamagedError("its pickle is truncated")
    return value, end


def _interpret(data: bytes | mmap.mmap, at: int) -> tuple[Any, int]:
    # One flat loop with the commonest opcodes first: a tensor takes about thirty of them.
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    push, uint32 = stack.append, _LENGTHS[4].unpack_from
    budget = MEMORY_LIMIT
    while (budget := budget - 40) > 0:
        code = data[at]
        at += 1
        if code == _LONG_BINPUT:
            memo[uint32(data, at)[0]] = stack[-1]
            at += 4
            budget -= 60
        elif code == _BININT1:
            push(data[at])
            at += 1
        elif code == _BINGET:
            push(memo[data[at]])
            at += 1
        elif code == _MARK:
            marks.append(len(stack))
        elif code == _TUPLE:
            first = marks.pop()
            stack[first:] = [tuple(stack[first:])]
        elif code in _MAKERS:
            first = len(stack) - _MAKERS[code]
            stack[first:] = [Node(_OPCODES[code], tuple(stack[first:]))]
            budget -= 220
        elif code in _CONSTANTS:
            push(_CONSTANTS[code])
        elif code in _SHORT_TUPLES:
            first = -_SHORT_TUPLES[code]
            stack[first:] = [tuple(stack[first:])]
            budget -= 24
        elif code in _SIZED:
            value, at = _sized_literal(data, code, at)
            push(value)
            budget -= 4 * len(value) + 40 if type(value) is str else 120
        elif code in _NUMBERS:
            push(_NUMBERS[code].unpack_from(data, at)[0])
            at += _NUMBERS[code].size
        elif code == _MEMOIZE:
            memo[len(memo)] = stack[-1]
            budget -= 60
        elif code == _BINPUT:
            memo[data[at]] = stack[-1]
            at += 1
        elif code == _LONG_BINGET:
            push(memo[uint32(data, at)[0]])
            at += 4
        elif code in _FILLERS:
            _fill(_OPCODES[code], stack, marks)
        elif _OPCODES[code] == pickle.STOP:
            return stack.pop(), at
        else:
            before, at = at, _rare_opcode(_OPCODES[code], data, at, stack, marks)
            budget -= 220 + 4 * (at - before)
    raise InputError(
        f"its pickle holds too many objects (the limit is {MEMORY_LIMIT >> 20} MB of them). Save the state dict alone"
    )


def _sized_literal(data: bytes | mmap.mmap, code: int, at: int) -> tuple[Any, int]:
    start = at + _SIZED[code]
    stop = start + _LENGTHS[_SIZED[code]].unpack_from(data, at)[0]
    if stop > len(data):
        raise ValueError("a literal runs past the end")
    if code in _TEXT and stop - start <= _INLINE_LIMIT:
        python2 = code in pickle.SHORT_BINSTRING + pickle.BINSTRING
        if not python2 or data[start:stop].isascii():
            return data[start:stop].decode("utf-8", "surrogatepass"), stop
    if code == pickle.LONG1[0] and stop - start <= 16:
        return int.from_bytes(data[start:stop], "little", signed=True), stop
    return Verbatim(data, at - 1, stop), stop


def _fill(opcode: bytes, stack: list[Any], marks: list[int]) -> None:
    first = len(stack) - {pickle.APPEND: 1, pickle.SETITEM: 2}.get(opcode, 0)
    first = marks.pop() if first == len(stack) else first
    values = stack[first:]
    del stack[first:]
    target = stack[-1]
    if opcode in (pickle.SETITEM, pickle.SETITEMS):
        if len(values) % 2:
            raise ValueError("a key has no value")
        target.pairs.extend(values)
    else:
        (target if type(target) is list else target.items).extend(values)


def _rare_opcode(opcode: bytes, data: bytes | mmap.mmap, at: int, stack: list[Any], marks: list[int]) -> int:
    if opcode == pickle.EMPTY_LIST:
        stack.append([])
    elif opcode == pickle.BUILD:
        state = stack.pop()
        stack[-1].state = state
    elif opcode == pickle.GLOBAL:
        module, at = _line(data, at)
        name, at = _line(data, at)
        stack.append(Global(module, name))
    elif opcode == pickle.STACK_GLOBAL:
        module, name = stack[-2:]
        if type(module) is not str or type(name) is not str:
            raise ValueError("a class name is not text")
        stack[-2:] = [Global(module, name)]
    elif opcode in (pickle.FROZENSET, pickle.OBJ):
        first = marks.pop()
        stack[first:] = [Node(opcode, tuple(stack[first:]))]
    elif opcode in (pickle.INT, pickle.LONG):
        text, at = _line(data, at)
        stack.append(int(text.removesuffix("L")))
    elif opcode == pickle.POP:
        (marks if marks and marks[-1] == len(stack) else stack).pop()
    elif opcode == pickle.POP_MARK:
        del stack[marks.pop() :]
    elif opcode in (pickle.PROTO, pickle.FRAME):
        at += 1 if opcode == pickle.PROTO else 8
    elif opcode != pickle.READONLY_BUFFER:
        raise ValueError(f"opcode {opcode!r} is not in pickle protocols 2 to 5")
    return at


def _line(data: bytes | mmap.mmap, at: int) -> tuple[str, int]:
    end = data.find(b"\n", at, at + 512)
    if end < 0:
        raise ValueError("a line does not end")
    return data[at:end].decode(), end + 1


def class_of(value: Any) -> Global | None:
    """The class or function that would build a node."""
    if type(value) is not Node or not value.operands:
        return None
    maker = value.operands[0]
    if type(maker) is Node and maker.opcode == pickle.BINPERSID and maker.operands:
        # The pre-zip format wraps a module's class as ("module", class, file, source).
        saved_id = maker.operands[0]
        maker = saved_id[1] if type(saved_id) is tuple and len(saved_id) == 4 else None
    return maker if type(maker) is Global else None


def arguments_of(node: Node) -> tuple[Any, ...]:
    arguments = node.operands[1] if len(node.operands) > 1 else ()
    return arguments if type(arguments) is tuple else ()


def pairs_of(value: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a dict or of any subclass; nothing for other objects."""
    if type(value) is not Node:
        return []
    if value.pairs:
        return list(zip(value.pairs[::2], value.pairs[1::2], strict=True))
    if class_of(value) == Global("collections", "OrderedDict"):
        # Python 2 passed the contents to the constructor.
        contents = next(iter(arguments_of(value)), None)
        if type(contents) is list:
            return [(pair[0], pair[1]) for pair in contents if type(pair) in (list, tuple) and len(pair) == 2]
    return []


def walk(root: Any) -> Iterator[Any]:
    """Every object that may hold a tensor, once."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            pending.extend(reversed([child for _, child in children(value)]))


PART, KEY = object(), object()  # in place of a name: an object's state or arguments, and a dict's own key


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """The objects right inside this one that may hold tensors, each with its key or index."""
    named: Iterable[tuple[Any, Any]] = ()
    if type(value) in (list, tuple):
        named = enumerate(value)
    elif type(value) is Node and value.opcode != pickle.BINPERSID:
        parts = ((PART, part) for part in (value.state, *value.operands[1:2]))
        named = chain(parts, ((KEY, key) for key in value.pairs[::2]), pairs_of(value), enumerate(value.items))
    return (pair for pair in named if _may_hold_tensors(pair[1]))


def _may_hold_tensors(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) > 8 or any(type(item) in (Node, list, tuple) for item in value)
    return type(value) is Node


def value_of(mapping: Any, wanted: str) -> Any:
    return next((value for key, value in pairs_of(mapping) if type(key) is str and key == wanted), None)
