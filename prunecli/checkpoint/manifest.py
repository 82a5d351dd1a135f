"""The record of what prunecli did to a checkpoint. It travels inside the file, so it is untrusted."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from prunecli.errors import InputError

VERSION = 2
MAX_BYTES = 24 << 20


class Pruned(NamedTuple):
    pattern: str
    axis: int
    nonzero: int
    retained: float  # the share of the dense magnitude that is left


@dataclass(frozen=True)
class Manifest:
    tensors: Mapping[str, Pruned] = field(default_factory=dict)
    removed_kept: bool = False  # whether the last run wrote the removed values beside the checkpoint
    spec: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)  # a registered architecture and its input
    slimmed: Mapping[str, Any] = field(default_factory=dict)  # the shapes of the tensors that lost channels
    groups: Mapping[str, int] = field(default_factory=dict)  # of the convolutions that lost some
    origin: Mapping[str, Any] = field(default_factory=dict)  # figures of the model before it was slimmed
    config: Mapping[str, Any] = field(default_factory=dict)  # the config.json of the folder that a file came from

    files: Mapping[str, Any] = field(default_factory=dict)  # of a folder: each one written, with its fingerprint
    attributes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by module, such as its head count
    removed: Mapping[str, Any] = field(default_factory=dict)  # by module: block or branch, and its number of outputs

    def with_prefix(self, prefix: str) -> "Manifest":
        """For a state dict that was alone when the manifest was written, and has company now."""
        if any(name.startswith(prefix) or "/" in name for name in (*self.tensors, *self.slimmed)):
            return self
        tensors = {prefix + name: entry for name, entry in self.tensors.items()}
        return replace(self, tensors=tensors, slimmed={prefix + name: own for name, own in self.slimmed.items()})

    def without_prefix(self, prefix: str) -> "Manifest":
        """For a file that holds only the state dict whose tensors have this prefix."""

        def bare(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {name[len(prefix) :]: entry for name, entry in entries.items() if name.startswith(prefix)}

        return replace(
            self, tensors=bare(self.tensors), slimmed=bare(self.slimmed), origin={} if prefix else self.origin
        )

    def dumps(self) -> str:
        tensors = {name: pruned._asdict() for name, pruned in self.tensors.items()}
        # Earlier releases can load all that needs neither.
        document = {"version": VERSION if self.attributes or self.removed else 1, **vars(self), "tensors": tensors}
        return json.dumps(document, separators=(",", ":"))


def loads(text: str | None, source: str) -> Manifest | None:
    """Everything works without a manifest, so one that makes no sense counts as none."""
    try:
        document = json.loads(text or "null")
    except (ValueError, RecursionError):
        return None
    match document:
        case {"version": int(version)} if version > VERSION:
            raise InputError(f"{source} was written by a newer prunecli (manifest {version}). Upgrade prunecli.")
        case {"version": 1 | 2, "tensors": dict(entries), "spec": dict(spec)}:
            tensors = {name: pruned for name, entry in entries.items() if (pruned := _pruned(entry))}
            parts = {
                key: value if type(value := document.get(key)) is dict else {}
                for key in ("model", "slimmed", "groups", "origin", "config", "files", "attributes", "removed")
            }
            parts["groups"] = _counts(parts["groups"])
            parts["attributes"] = {path: _counts(own) for path, own in parts["attributes"].items() if type(own) is dict}
            parts["removed"] = {path: own for path, own in parts["removed"].items() if _is_removal(own)}
            return Manifest(tensors, document.get("removed_kept") is True, spec, **parts)
    return None


def _counts(values: Mapping[str, Any]) -> dict[str, int]:
    return {name: count for name, count in values.items() if type(count) is int}


def _is_removal(entry: Any) -> bool:
    match entry:
        case ["block" | "branch", int(outputs)]:
            return 0 <= outputs < 100
    return False


def _pruned(entry: Any) -> Pruned | None:
    match entry:
        case {"pattern": str(pattern), "axis": int(axis), "nonzero": int(nonzero), "retained": float(share)}:
            return Pruned(pattern, axis, nonzero, share) if 0 <= share <= 1 else None
    return None
