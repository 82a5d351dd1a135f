"""A data reference to a Data."""

import os
from collections.abc import Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from prunecli.config.schema import DataSpec
from prunecli.data import array_files, audio, tables
from prunecli.data.arrays import read_arrays
from prunecli.data.columns import find_roles
from prunecli.data.files import names_under
from prunecli.data.padding import collate
from prunecli.data.request import Request, Role
from prunecli.data.sentences import read_sentences
from prunecli.data.signals import read_signals
from prunecli.data.source import Data, Indices, batch_size_for, derive_seed, seed_everything
from prunecli.data.text import read_windows
from prunecli.errors import InputError
from prunecli.models.adapters import huggingface
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model
from prunecli.usercode import blame, folder_of, importable, is_code_reference, load_code, require_package

_AUDIO_INPUTS = ("input_values", "input_features")


def open_data(role: Role, model: Model, settings: DataSpec, resources: ExitStack) -> Data:
    """The data that the settings give for this role, as this model takes it."""
    reference = getattr(settings, role)
    pad_token = getattr(getattr(model.module, "config", None), "pad_token_id", None) or 0
    if not isinstance(reference, str | os.PathLike):
        data = _from_code(reference, type(reference).__name__, settings, pad_token)
    elif isinstance(reference, str) and is_code_reference(reference):
        resources.enter_context(importable(folder_of(reference)))  # a spawned worker imports the code anew
        data = _from_code(reference, reference, settings, pad_token)
    else:
        data = _from_path(Request(Path(reference).expanduser(), role, model, settings, resources))
    return replace(data, model=model.info, task=data.task or settings.task, output=settings.output)


def _from_path(request: Request) -> Data:
    path, suffix, model = request.path, request.path.suffix.lower(), request.model
    if not path.exists():
        raise InputError(f"The data {path} does not exist. Check the path.")
    if path.is_dir() or suffix in (".yaml", ".yml"):
        return _from_folder(request)
    if suffix in array_files.SUFFIXES:
        return read_arrays(request)
    if suffix not in (".txt", *tables.SUFFIXES):
        raise InputError(
            f"{path} is not a kind of data that prunecli reads. Use a folder of images or audio, a data.yaml, "
            ".csv, .tsv, .parquet, .jsonl, .txt, .npz, .npy, .pt, .safetensors, or file.py:function."
        )
    if model.info.input_name in _AUDIO_INPUTS and suffix != ".txt":
        return audio.read_audio(request)
    source, is_hugging_face = request.settings.tokenizer or model.folder, model.info.library == "transformers"
    if is_hugging_face and not model.info.takes_tokens:
        raise InputError(
            f"The model takes {model.info.input_name}, which {path} does not hold. Give a folder or arrays."
        )
    header = next(tables.read_chunks(path), tables.Chunk((), {})).columns if not is_hugging_face else {}
    roles = (
        find_roles(path, header, ["text", "text_pair", "label"], request.columns) if suffix != ".txt" and header else {}
    )
    is_text = is_hugging_face or suffix == ".txt" or (model.info.takes_tokens and "text" in roles)
    if not (is_text or huggingface.has_tokenizer(source)):
        return read_signals(request)
    is_running = model.info.task == "language" or not (is_hugging_face or "label" in roles)
    return (read_windows if is_running else read_sentences)(request, huggingface.load_tokenizer(source))


def _from_folder(request: Request) -> Data:
    path, info = request.path, request.model.info
    names = list(islice(names_under(path), 200)) if path.is_dir() else []
    if info.input_name in _AUDIO_INPUTS or 2 * sum(n.lower().endswith(audio.SUFFIXES) for n in names) > len(names):
        return audio.read_audio(request)
    require_package("PIL", "vision")
    from prunecli.data import boxes, images, masks

    if described := next((name for name in names if name.lower() in ("data.yaml", "dataset.yaml")), None):
        request = replace(request, path=path / described)
    if request.path.is_file():
        return boxes.read_boxes(request)
    layout = None if info.detector else masks.find_layout(request)
    return masks.read_masked(request, layout) if layout else images.read_images(request)


def _made(given: Any) -> Any:
    given = load_code(given) if isinstance(given, str) else given
    seed_everything(0)  # generated data must be the same in every process, and after --resume
    return given() if callable(given) else given


def _from_code(given: Any, name: str, settings: DataSpec, pad_token: int) -> Data:
    with blame(f"Making the data {name}"):
        source = _made(given)
        if isinstance(source, IterableDataset):
            source = DataLoader(source, settings.batch_size or 32, collate_fn=partial(collate, pad_token=pad_token))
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
        elements = sum(tensor.numel() for tensor in tensors_in(collate([source[0]])))

    fetch = _Samples(name, source, given if isinstance(given, str) else None, pad_token)
    return Data(name, count, fetch, batch_size=batch_size_for(elements), is_users=True)


@dataclass(frozen=True)
class _Samples:
    name: str
    dataset: Any
    reference: str | None
    pad_token: int

    def __call__(self, indices: Indices, seed: int | None) -> Any:
        with blame(f"Reading from {self.name}"):
            seed_everything(derive_seed(seed or 0, int(indices[0])))
            return collate([self.dataset[index] for index in indices.tolist()], self.pad_token)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker makes its own, since a data set often holds a lambda or is a local class."""
        if self.reference:
            return _remade, (self.reference, self.pad_token)
        return _Samples, (self.name, self.dataset, None, self.pad_token)


def _remade(reference: str, pad_token: int) -> _Samples:
    return _Samples(reference, _made(reference), reference, pad_token)
