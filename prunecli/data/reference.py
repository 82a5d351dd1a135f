"""A data reference to a Data."""

import os
from collections.abc import Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from prunecli.config.schema import DataSpec
from prunecli.data.arrays import read_arrays
from prunecli.data.source import Data, Indices, batch_size_for, derive_seed, seed_everything
from prunecli.data.text import read_text
from prunecli.errors import InputError, trying
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.usercode import blame, folder_of, importable, is_code_reference, load_code, require_package


def open_data(reference: Any, model: Model, settings: DataSpec, resources: ExitStack, is_labelled: bool = True) -> Data:
    data = _read(reference, model, settings, resources, is_labelled)
    return replace(data, model=model.info, task=settings.task, output=settings.output)


def _read(reference: Any, model: Model, settings: DataSpec, resources: ExitStack, is_labelled: bool) -> Data:
    if not isinstance(reference, str | os.PathLike):
        return _from_code(reference, type(reference).__name__, settings)
    if isinstance(reference, str) and is_code_reference(reference):
        resources.enter_context(importable(folder_of(reference)))  # a spawned worker imports the code anew
        return _from_code(reference, reference, settings)
    path = Path(reference).expanduser()
    if not path.exists():
        raise InputError(f"The data {path} does not exist. Check the path.")
    if path.is_dir():
        require_package("PIL", "vision")
        from prunecli.data.images import read_images

        return read_images(path, model, settings, is_labelled)
    if path.suffix in (".npz", ".safetensors"):
        return read_arrays(path, model, settings)
    if path.suffix in (".txt", ".jsonl"):
        return read_text(path, model, settings, resources, is_labelled)
    raise InputError(
        f"{path} is not a kind of data that prunecli reads. "
        "Use an image folder, .npz, .safetensors, .txt, .jsonl, or file.py:function."
    )


def _made(given: Any) -> Any:
    given = load_code(given) if isinstance(given, str) else given
    seed_everything(0)  # generated data must be the same in every process, and after --resume
    return given() if callable(given) else given


def _from_code(given: Any, name: str, settings: DataSpec) -> Data:
    with blame(f"Making the data {name}"):
        source = _made(given)
        if isinstance(source, IterableDataset):
            source = DataLoader(source, settings.batch_size or 32, collate_fn=_collate)
        is_loader = isinstance(source, DataLoader)
        if not is_loader and not (hasattr(source, "__getitem__") and isinstance(source, Sized)):
            raise InputError(f"{name} gave {type(source).__name__}. It must give a Dataset or a DataLoader.")
        is_stream = is_loader and isinstance(source.dataset, IterableDataset) and not isinstance(source.dataset, Sized)
        count = sum(1 for _ in source) if is_stream else len(source)
        if count and is_stream and next(iter(source), None) is None:
            raise InputError(f"{name} can be read only once. Start its stream afresh in `__iter__`.")
        if not count:
            raise InputError(f"{name} has no samples. Check what it returns.")
        if is_loader:
            return Data(name, count, loader=source)
        elements = sum(tensor.numel() for tensor in tensors_in(_collate([source[0]])))

    fetch = _Samples(name, source, given if isinstance(given, str) else None)
    return Data(name, count, fetch, batch_size=batch_size_for(elements), is_users=True)


@dataclass(frozen=True)
class _Samples:
    name: str
    dataset: Any
    reference: str | None

    def __call__(self, indices: Indices, seed: int | None) -> Any:
        with blame(f"Reading from {self.name}"):
            seed_everything(derive_seed(seed or 0, int(indices[0])))
            return _collate([self.dataset[index] for index in indices.tolist()])

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker makes its own, since a data set often holds a lambda or is a local class."""
        return (_remade, (self.reference,)) if self.reference else (_Samples, (self.name, self.dataset, None))


def _remade(reference: str) -> _Samples:
    return _Samples(reference, _made(reference), reference)


def _collate(samples: list[Any]) -> Any:
    """Samples whose targets are dicts, as detectors have them, or that differ in size, stay lists."""
    is_tuple = isinstance(samples[0], tuple | list)
    if not (is_tuple and isinstance(samples[0][-1], dict)):
        with trying(RuntimeError):
            return default_collate(samples)
    return tuple(map(list, zip(*samples, strict=True))) if is_tuple else samples
