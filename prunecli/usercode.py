"""Loading `file.py:name` and `package.module:name`. References come from flags and specs only."""

import importlib
import importlib.util
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from prunecli.errors import InputError, PruneError, raise_if_exhausted, suggestion

_REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*")


def is_code_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def load_code(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    with blame(f"Importing {source}"):
        module = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import_module(source)
    try:
        found: object = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{source} defines no '{name}'.{suggestion(name, vars(module))}") from None
    if not callable(found):
        raise InputError(f"{reference} cannot be called. Name a function or a class.")
    return found


@contextmanager
def blame(action: str) -> Iterator[None]:
    """Report a failure in the user's code as bad input, not as ours."""
    try:
        yield
    except PruneError:
        raise
    except (Exception, SystemExit) as error:
        raise_if_exhausted(error)
        raise InputError(
            f"{action} failed with {type(error).__name__}: {str(error)[:400]}\n-v shows the traceback."
        ) from error


def folder_of(reference: str) -> Path:
    """Where the code of a reference is imported from."""
    source = reference.rpartition(":")[0]
    return Path(source).expanduser().resolve().parent if source.endswith(".py") else Path.cwd()


def _import_module(name: str) -> ModuleType:
    # A console script lacks the working directory on its path, which `python -m` would have.
    with importable(Path.cwd()):
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path before the colon.")
    folder, stem, path = path.parent.resolve(), path.stem, path.resolve()
    unique = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"  # a class's name ends up in exports, where no path belongs
    if re.search(rb"^from \.", path.read_bytes(), re.MULTILINE):  # as a model's code from the Hub has them
        sys.modules.setdefault(unique, ModuleType(unique)).__path__ = [str(folder)]
        return importlib.import_module(f"{unique}.{stem}")
    for name in (path.stem, unique):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    # Pickles and dataclasses find a module by its plain name, but that must not displace another module.
    name = unique if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with importable(path.parent):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Nothing is cached beside the code, which may lie in an input folder."""
    sys.path.insert(0, str(folder))
    wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        sys.path.remove(str(folder))


def require_package(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"This needs {name} ({error}). Install it with prunecli's `{extra}` extra.") from error
