"""Audio files, in a folder or listed in a table, with transcripts or classes if they have any."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from prunecli.data import tables
from prunecli.data.classes import class_folders, find_classes
from prunecli.data.columns import read_records
from prunecli.data.decoder import with_decoder
from prunecli.data.files import files_checksum, in_threads, names_under
from prunecli.data.labels import label_reader
from prunecli.data.padding import IGNORED, padded
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices, checksum_of
from prunecli.data.text import text_length
from prunecli.errors import InputError, some_of
from prunecli.models.adapters import huggingface
from prunecli.usercode import blame, require_package

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au")
OTHER_SUFFIXES = (".m4a", ".aac", ".wma", ".webm")
_LONGEST_SECONDS = 30
Source = Path | bytes  # Parquet may hold the file itself


class _Clips(NamedTuple):
    sources: Sequence[Source]
    texts: Sequence[str | None]
    labels: torch.Tensor | None = None
    classes: Sequence[str] = ()
    guesses_classes: bool = False


def read_audio(request: Request) -> Data:
    model, notes = request.model, list[str]()
    transcribes = model.info.has_decoder or "CTC" in type(model.module).__name__
    clips = (_in_folder if request.path.is_dir() else _in_table)(request, transcribes, notes)
    if not clips.sources:
        raise InputError(f"{request.path} holds no audio. Give WAV, FLAC, Ogg or MP3 files.")
    is_transcribed = transcribes and request.wants_labels and any(text is not None for text in clips.texts)
    headers = list(map(_header, clips.sources))
    rate, extract = _extractor(request, {header.samplerate for header in headers})
    long = [index for index, header in enumerate(headers) if header.duration > _LONGEST_SECONDS]
    if is_transcribed and (bad := long or [index for index, text in enumerate(clips.texts) if text is None]):
        problem = f"is longer than {_LONGEST_SECONDS} s. Split it" if long else "has no transcript. Give each one"
        raise InputError(f"{_name(clips.sources[bad[0]])} {problem}, or leave all transcripts out.")
    notes += [f"Of {len(long)} longer recordings, the first {_LONGEST_SECONDS} s were used."] * bool(long)
    texts = clips.texts

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, Any]:
        inputs = extract(in_threads(lambda index: _waveform(clips.sources[index], rate), indices))
        if is_transcribed and not model.info.has_decoder:
            own = [texts[index] or "" for index in indices.tolist()]
            return inputs, {"tokens": padded([_letters(tokenizer, text) for text in own], IGNORED), "texts": own}
        return inputs, None if clips.labels is None else clips.labels[torch.from_numpy(indices.copy())]

    needs_tokenizer = model.info.has_decoder or is_transcribed
    tokenizer = huggingface.load_tokenizer(request.settings.tokenizer or model.folder) if needs_tokenizer else None
    paths = [source for source in clips.sources if isinstance(source, Path)]
    data = Data(
        str(request.path),
        len(clips.sources),
        fetch,
        batch_size=8,
        # Without a mask, the padding changes what a model makes of the shorter clips.
        scoring_batch=1 if model.info.input_name == "input_values" else None,
        targets=clips.labels,
        task="ctc" if is_transcribed else None,
        tokenizer=tokenizer,
        classes=clips.classes,
        guesses_classes=clips.guesses_classes,
        checksum=partial(files_checksum, paths, checksum_of([list(texts), clips.labels])),
        notes=notes,
    )
    if not model.info.has_decoder:
        return data
    # Whisper learns best from its own punctuation and letter case, so calibration lets it write its own text.
    return with_decoder(
        data,
        model,
        tokenizer,
        lambda at: [texts[i] if is_transcribed else None for i in at],
        text_length(request),
        is_transcribed,
    )


def _in_folder(request: Request, transcribes: bool, notes: list[str]) -> _Clips:
    folder, names = request.path, list(names_under(request.path))
    for name in (name for name in names if name.lower().endswith(OTHER_SUFFIXES)):
        raise InputError(f"prunecli cannot read audio such as {folder / name}. Convert it to WAV or FLAC.")
    sounds = [name for name in names if name.lower().endswith(SUFFIXES)]
    lists = [name for name in names if "/" not in name and name.lower().endswith(tables.SUFFIXES)]
    if request.wants_labels and lists:
        if len(lists) > 1:
            raise InputError(f"{folder} has several tables ({some_of(lists)}). Name the one that lists the clips.")
        clips = _in_table(replace(request, path=folder / lists[0]), transcribes, notes)
        unlisted = len(sounds) - len(clips.sources)
        notes += [f"{unlisted} audio files that {lists[0]} does not list were not read."] * (unlisted > 0)
        return clips
    paths = [folder / name for name in sounds]
    if transcribes:
        return _Clips(paths, _transcripts(folder, names, sounds) if request.wants_labels else [None] * len(paths))
    folders = class_folders(folder) if request.wants_labels and request.model.info.task != "features" else []
    if not folders or any("/" not in name for name in sounds):
        return _Clips(paths, [None] * len(paths))
    classes = find_classes(folder, folders, request.model, request.settings)
    labels = torch.tensor([classes.labels[name.partition("/")[0]] for name in sounds])
    return _Clips(paths, [None] * len(paths), labels, classes.names, classes.is_guessed)


def _transcripts(folder: Path, names: Sequence[str], sounds: Sequence[str]) -> list[str | None]:
    """From `NAME.txt` beside each clip, or from LibriSpeech's `*.trans.txt` with a name and a text on each line."""
    stems, known = {name.rpartition(".")[0] for name in sounds}, dict[str, str]()
    for name in (name for name in names if name.lower().endswith((".txt", ".lab"))):
        if name.endswith(".trans.txt") or name[:-4] in stems:
            try:
                text = (folder / name).read_text(encoding="utf-8-sig")
            except UnicodeDecodeError as error:
                raise tables.not_utf8(folder / name) from error
            lines = (line.partition(" ") for line in text.splitlines())
            listed = {name[: name.rfind("/") + 1] + stem: words for stem, _, words in lines}
            known |= {name[:-4]: " ".join(text.split())} if name[:-4] in stems else listed
    return [known.get(name.rpartition(".")[0]) for name in sounds]


def _in_table(request: Request, transcribes: bool, notes: list[str]) -> _Clips:
    roles = ["audio", *["text" if transcribes else "label"] * request.wants_labels]
    reader, sources, texts, labels = label_reader(request), list[Source](), [], []
    for place, row, commas in read_records(request, roles, notes):
        cell = row["audio"]
        cell = cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell
        if not isinstance(cell, bytes):
            beside = [request.path.parent / inner / str(cell).strip() for inner in ("", "clips", "wavs", "audio")]
            if (cell := next((path for path in beside if path.is_file()), None)) is None:
                raise InputError(f"{tables.place_in(request.path, place)}: {beside[0]} does not exist. Check the path.")
        sources.append(cell)
        texts.append(row.get("text"))
        labels += [reader.row(row["label"], place, commas)] if "label" in row else []
    return _Clips(sources, texts, reader.tensor(labels) if labels else None)


def _name(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "A clip in the table"


def _opened(source: Source, read: Callable[[Any], Any]) -> Any:
    try:
        return read(source if isinstance(source, Path) else BytesIO(source))
    except RuntimeError as error:
        raise InputError(f"{_name(source)} cannot be read as audio. Remove or replace it.") from error


def _header(source: Source) -> Any:
    header = _opened(source, require_package("soundfile", "audio").info)
    if not header.frames:
        raise InputError(f"{_name(source)} holds no sound. Remove it.")
    return header


def _waveform(source: Source, rate: int) -> Any:
    """Mono, at this rate."""

    def read(given: Any) -> Any:
        with require_package("soundfile", "audio").SoundFile(given) as file:
            return file.read(_LONGEST_SECONDS * file.samplerate, "float32", always_2d=True).mean(1), file.samplerate

    samples, own_rate = _opened(source, read)
    return samples if own_rate == rate else require_package("soxr", "audio").resample(samples, own_rate, rate)


def _extractor(request: Request, rates: set[int]) -> tuple[int, Callable[[list[Any]], Any]]:
    """The model's sample rate, and the way from waveforms to its inputs."""
    model = request.model
    if model.info.library == "transformers":
        extractor = huggingface.load_feature_extractor(model.folder)
        # Whisper's pads every clip to 30 s by itself.
        options = {} if hasattr(extractor, "n_samples") or hasattr(extractor, "max_length") else {"padding": True}

        def extract(waveforms: list[Any]) -> Any:
            with blame("The model's feature extractor"):
                return dict(extractor(waveforms, sampling_rate=extractor.sampling_rate, return_tensors="pt", **options))

        return extractor.sampling_rate, extract
    if request.settings.sample_rate is None and len(rates) > 1:
        raise InputError(
            f"{request.path} has several sample rates ({some_of(list(map(str, sorted(rates))))}), and the model does "
            "not say which it takes. Set data.sample_rate in the spec."
        )

    def stack(waveforms: list[Any]) -> torch.Tensor:
        """Cut or padded to the input shape, if there is one."""
        batch = padded([torch.from_numpy(np.ascontiguousarray(own)) for own in waveforms])
        shape = model.shapes[0][1:] if model.shapes else batch.shape[1:]
        return F.pad(batch, (0, shape[-1] - batch.shape[1])).view(len(batch), *[1] * (len(shape) - 1), -1)

    return request.settings.sample_rate or min(rates), stack


def _letters(tokenizer: Any, text: str) -> torch.Tensor:
    """A CTC vocabulary has one letter case and next to no punctuation."""
    vocabulary = tokenizer.get_vocab()
    text = text if ("a" in vocabulary) == ("A" in vocabulary) else text.upper() if "A" in vocabulary else text.lower()
    tokens = tokenizer(re.sub(r"[-\s]+", " ", text), add_special_tokens=False)["input_ids"]
    return torch.tensor([token for token in tokens if token != tokenizer.unk_token_id], dtype=torch.long)
