"""Image folders, flat or with a folder for each class. Only the file names are held in memory."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil, exp, log, sqrt
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from prunecli.data.preprocessing import Preprocessing, preprocessing_for
from prunecli.data.source import Data, Indices, batch_size_for
from prunecli.errors import InputError, printable, some_of, suggestion
from prunecli.models.model import Model
from prunecli.spec import DataSpec

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_MAX_CHECKED = 20_000
_SMALLEST_CROP = 0.5  # of the area: milder than training from scratch, since the runs are short
_THREADS = 8


def class_folders(folder: Path) -> list[str]:
    return sorted(
        entry.name for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith((".", "__"))
    )


def read_images(
    folder: Path, model: Model, settings: DataSpec, fallback_classes: Sequence[str], is_labelled: bool
) -> Data:
    """`fallback_classes` are the training set's, for a validation set that may lack some."""
    folders = class_folders(folder) if is_labelled else []
    label_of, guessed = _labels(folder, folders, model, settings, fallback_classes) if folders else ({}, ())
    names = [np.array([os.fsencode(name) for name in _image_names(folder, sub)], "S") for sub in folders or [""]]
    files = np.concatenate(names)
    if not len(files):
        raise InputError(f"{folder} holds no images. Give a folder of them, or of one folder for each class.")
    labels = np.repeat([label_of[name] for name in folders], list(map(len, names))) if folders else None
    steps = preprocessing_for(model, settings)
    augments = settings.augment if settings.augment is not None else min(steps.size) > 64
    notes: list[str] = []
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (steps.mean, steps.std))

    def path_of(index: int) -> Path:
        return folder / os.fsdecode(files[index])

    def load(seed: int | None, index: int) -> tuple[Any, int]:
        for candidate in range(index, index + min(len(files), 50)):
            candidate %= len(files)
            generator = np.random.default_rng([seed, candidate]) if seed is not None and augments else None
            try:
                return _decode(path_of(candidate), steps, generator), candidate
            except _UNREADABLE as error:
                if seed is None:
                    raise _unreadable([path_of(candidate)]) from error
                # In training, one bad file must not cost the run: the next image stands in.
                if (note := f"Skipped the unreadable image {path_of(candidate)}.") not in notes and len(notes) < 20:
                    notes.append(note)
                    print(printable(note), file=sys.stderr)
        raise _unreadable([path_of(index)])

    def fetch(indices: Indices, seed: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        # Pillow releases the GIL while it decodes and resizes, which only large images spend their time on.
        with ThreadPoolExecutor(min(torch.get_num_threads(), _THREADS)) as pool:
            pixels, used = zip(*(pool.map if min(steps.size) > 64 else map)(partial(load, seed), indices), strict=True)
        batch = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous().float()
        return batch.sub_(255 * mean).div_(255 * std), None if labels is None else torch.from_numpy(labels[list(used)])

    checked = range(0, len(files), ceil(len(files) / _MAX_CHECKED))
    if broken := [path for path in map(path_of, checked) if not _has_header(path)]:
        raise _unreadable(broken)
    return Data(
        str(folder),
        len(files),
        fetch,
        batch_size=batch_size_for(3 * steps.size[0] * steps.size[1]),
        targets=None if labels is None else torch.from_numpy(labels),
        guessed_classes=guessed,
        augments=augments,
        notes=notes,
    )


def _image_names(folder: Path, subfolder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder / subfolder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        inside = os.path.relpath(parent, folder)
        yield from (f"{inside}/{n}" for n in sorted(names) if n.lower().endswith(_SUFFIXES) and not n.startswith("."))


def _labels(
    folder: Path, folders: Sequence[str], model: Model, settings: DataSpec, fallback: Sequence[str]
) -> tuple[dict[str, int], Sequence[str]]:
    """Each folder's label, and the list of classes if it was only inferred from folder names."""
    if not settings.classes:
        known = model.labels
        if folders and all(name in known for name in folders):
            return known, ()
        classes = fallback if set(folders) <= set(fallback) else folders
        return {name: label for label, name in enumerate(classes)}, classes if folders else ()
    lines = _class_list(settings.classes)
    # A line may describe its class after the name, as in "n01440764 tench".
    label_of = {line.split()[0]: i for i, line in enumerate(lines)} | {line: i for i, line in enumerate(lines)}
    for name in folders:
        if name not in label_of:
            raise InputError(f"--classes does not list '{name}', a folder of {folder}.{suggestion(name, lines)}")
        if lines.count(name) > 1:
            raise InputError(f"--classes lists '{name}' more than once. Give each class its own name.")
    return label_of, ()


def _class_list(given: str | Sequence[str]) -> list[str]:
    if isinstance(given, str) and ("," not in given or Path(given).is_file()):
        try:
            given = Path(given).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read --classes {given} ({error}). Give a UTF-8 file, a class a line.") from error
    return [name.strip() for name in (given.split(",") if isinstance(given, str) else given) if name.strip()]


def _has_header(path: Path) -> bool:
    try:
        Image.open(path).close()
    except _UNREADABLE:
        return False
    return True


def _unreadable(paths: Sequence[Path]) -> InputError:
    return InputError(f"Cannot read the image {some_of(list(map(str, paths)))}. Remove or replace it.")


def _decode(path: Path, steps: Preprocessing, generator: np.random.Generator | None) -> Any:
    """Bytes of shape (height, width, channels). Without a generator this is the model's own evaluation crop."""
    height, width = steps.size
    resample, mode = Image.Resampling[steps.interpolation.upper()], "RGB" if steps.channels == 3 else "L"
    with Image.open(path) as file:
        if generator is not None:  # a large JPEG decodes several times faster at the scale that the crop needs
            file.draft(mode, (ceil(width / sqrt(_SMALLEST_CROP)), ceil(height / sqrt(_SMALLEST_CROP))))
        # Converting would clip 16-bit pixels, not scale them.
        image = (file.point(lambda value: value / 257) if file.mode.startswith("I") else file).convert(mode)
    if generator is not None:
        area, ratio = (
            generator.uniform(_SMALLEST_CROP, 1) * image.width * image.height,
            exp(generator.uniform(-1, 1) * log(4 / 3)),
        )
        across, down = (
            min(sqrt(area * ratio * width / height), image.width),
            min(sqrt(area / ratio * height / width), image.height),
        )
        left, top = generator.uniform(0, image.width - across), generator.uniform(0, image.height - down)
        box = (left, top, min(left + across, image.width), min(top + down, image.height))
        pixels = np.asarray(image.resize((width, height), resample, box))
        return (pixels[:, ::-1] if generator.random() < 0.5 else pixels).reshape(height, width, -1)
    if isinstance(steps.resize, int):
        scaled = [int(steps.resize * side / min(image.size)) for side in image.size]
        image = image.resize((scaled[0], scaled[1]), resample)
    else:
        image = image.resize(steps.resize[::-1], resample)
    margins = (image.width - width, image.height - height)
    left, top = (margin // 2 if steps.rounds_down else round(margin / 2) for margin in margins)
    return np.asarray(image.crop((left, top, left + width, top + height))).reshape(height, width, -1)
