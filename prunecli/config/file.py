"""Reading a YAML spec, with errors that name the line and the key."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import pydantic
import yaml

from prunecli.config.schema import Spec, marks
from prunecli.config.values import CODE, DERIVED, LIST, PATH, SYNTHETIC, SettingError
from prunecli.errors import InputError, suggestion
from prunecli.usercode import is_code_reference

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 1 << 20, 100_000, 32
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_ARGUMENTS = ("model", "args")
Place = tuple[str | int, ...]


@dataclass
class _Document:
    path: Path
    lines: dict[Place, int] = field(default_factory=dict)
    values: int = 0

    def error(self, place: Place, problem: str) -> InputError:
        known = next((place[:n] for n in range(len(place), 0, -1) if place[:n] in self.lines), None)
        return InputError(f"{self.path}{f', line {self.lines[known]}' if known else ''}: {problem}")


def read_spec(path: Path) -> Spec:
    document = _Document(path)
    settings = _plain(_compose(path), (), document) or {}
    if not isinstance(settings, dict):
        raise document.error((), "a spec is a mapping of keys to values, such as 'sparsify: {pattern: 2:4}'.")
    try:
        spec = pydantic.TypeAdapter(Spec).validate_python(_known_keys(settings, Spec(), (), document))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = tuple(part for n, part in enumerate(first["loc"]) if first["loc"][: n + 1] in document.lines)
        problem = first["msg"].replace("Input should", "should").replace("a valid tuple", "a list")
        raise document.error(place, f"{_dotted(place)} {problem} (it is {first['input']!r:.60}).") from None
    finished: Spec = _finish(spec, (), document)
    return replace(finished, sections=frozenset(settings))


def _compose(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as handle:
            text = handle.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise InputError(f"{path} is over the limit of 1 MB for a spec. Check the path after -c.")
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        return node
    except OSError as error:
        raise InputError(f"Cannot read the spec {path}: {error.strerror}. Check the path after -c.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{path}{line}: not valid YAML ({error.problem}). Indent with spaces, and quote globs."
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {_MAX_DEPTH} deep. Flatten it.") from None


def _plain(node: yaml.Node | None, place: Place, document: _Document) -> Any:
    """Scalars stay text, for pydantic to read by their setting's type.

    YAML 1.1 would turn `2:4` into 124 and a layer called `1.10` into 1.1, and leave `1e-3` a string.
    """
    document.values += 1
    if document.values > _MAX_VALUES or len(place) > _MAX_DEPTH:
        raise document.error((), f"a spec is limited to {_MAX_VALUES:,} values and {_MAX_DEPTH} levels.")
    if node is None or node.tag == _NULL:
        return None
    if isinstance(node, yaml.ScalarNode):
        return _typed(node.value) if place[:2] == _ARGUMENTS and node.style is None else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*place, index), document) for index, item in enumerate(node.value)]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise document.error(place, "a key must be plain text. Put quotes around it.")
        inner = (*place, key.value)
        document.lines[inner] = key.start_mark.line + 1
        if key.value in own:
            raise document.error(inner, f"{_dotted(inner)} is given twice. Remove one.")
        content = _plain(value, inner, document)
        if key.tag == _MERGE and isinstance(content, dict):
            merged |= content
        else:
            own[key.value] = content
    return merged | own


def _typed(text: str) -> Any:
    """A model's arguments have no declared types, so an unquoted value is whatever it looks like."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE` from the command line. The value is YAML, and a list needs no brackets."""
    key, equals, value = text.partition("=")
    listed = f"[{value.strip('()')}]" if "," in value and value[0] not in "[{'\"" else value
    with suppress(yaml.YAMLError, RecursionError):
        if key and equals:
            return key, _plain(yaml.compose(listed, yaml.SafeLoader), _ARGUMENTS, _Document(Path("--model-arg")))
    raise InputError(f"--model-arg '{text}' is not KEY=VALUE. Write it as classes=10 or cfg=32,M,64.")


def _known_keys(settings: dict[str, Any], defaults: Any, place: Place, document: _Document) -> dict[str, Any]:
    known = {item.name: item for item in fields(defaults) if DERIVED not in marks(item)}
    result: dict[str, Any] = {}
    for key, value in settings.items():
        inner = (*place, key)
        if key not in known:
            sections = [name for name in known if hasattr(getattr(defaults, name), "validate")]
            nested = [f"{name}.{key}" for name in sections if hasattr(getattr(defaults, name), key)]
            hint = suggestion(key, nested or known) or f" The keys here are {', '.join(known)}."
            raise document.error(inner, f"unknown key '{_dotted(inner)}'.{hint}")
        if is_dataclass(getattr(defaults, key)) and isinstance(value, dict):
            result[key] = _known_keys(value, getattr(defaults, key), inner, document)
        elif is_dataclass(getattr(defaults, key)) and value is not None:
            raise document.error(inner, f"{_dotted(inner)} should hold keys and values, indented below it.")
        elif value is not None:
            result[key] = [value] if LIST in marks(known[key]) and isinstance(value, str) else value
    return result


def _finish(section: Any, place: Place, document: _Document) -> Any:
    """Check the values, and make the paths relative to the spec's folder."""
    try:
        section.validate()
    except SettingError as error:
        raise document.error((*place, error.key), _dotted((*place, str(error)))) from None
    changes = {}
    for item in fields(section):
        value = getattr(section, item.name)
        if is_dataclass(value):
            changes[item.name] = _finish(value, (*place, item.name), document)
        elif isinstance(value, Mapping):
            changes[item.name] = {key: _rebase(entry, item, document.path.parent) for key, entry in value.items()}
        else:
            changes[item.name] = _rebase(value, item, document.path.parent)
    return replace(section, **changes)


def _rebase(value: Any, item: Field[Any], folder: Path) -> Any:
    if not isinstance(value, str) or value.startswith("hf://"):
        return value
    if (item.name, value) == ("calibration", SYNTHETIC) and not (folder / value).exists():
        return value
    is_path = ".py:" in value if is_code_reference(value) and CODE in marks(item) else PATH in marks(item)
    return str(folder / Path(value).expanduser()) + "/" * value.endswith("/") if is_path else value


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))
