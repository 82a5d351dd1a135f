"""Image folders, flat or with a folder for each class. Only the file names are held in memory."""

import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunecli.data import decoding
from prunecli.data.classes import Classes, class_folders, find_classes
from prunecli.data.files import in_threads, names_under
from prunecli.data.preprocessing import preprocessing_for
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices, batch_size_for
from prunecli.errors import InputError, printable, some_of
from prunecli.usercode import blame

_MAX_CHECKED = 20_000


def read_images(request: Request) -> Data:
    folder, model, settings = request.path, request.model, request.settings
    folders = class_folders(folder) if request.wants_labels and not model.info.detector else []
    classes = find_classes(folder, folders, model, settings) if folders else Classes({})
    # Beside class folders, a file has no class.
    unused = [entry.name for entry in os.scandir(folder) if folders and entry.is_file() and entry.name[0] != "."]
    names = [np.array([os.fsencode(n) for n in image_names(folder, sub, unused)], "S") for sub in folders or [""]]
    files = np.concatenate(names)
    if not len(files):
        raise InputError(f"{folder} holds no images. Give a folder of them, or of one folder for each class.")
    labels = np.repeat([classes.labels[name] for name in folders], list(map(len, names))) if folders else None
    steps = preprocessing_for(model, settings)
    augments = settings.augment if settings.augment is not None else min(steps.size) > 64
    kind = "images of a class" if folders else "images"
    notes = [f"Files in {folder} that are not {kind} were not read: {some_of(unused, 3)}."] * bool(unused)

    def path_of(index: int) -> Path:
        return folder / os.fsdecode(files[index])

    def read(index: int, seed: int | None) -> Any:
        """The model's input if its library makes that, and otherwise bytes that are still to be normalised."""
        if seed is not None and augments:
            image = decoding.open_image(path_of(index), steps.channels, steps.size)
            box, flips = decoding.random_box(image, steps.size, np.random.default_rng([seed, index]))
            return decoding.resized(image, steps.size, steps.interpolation, box, flips)
        image = decoding.open_image(path_of(index), steps.channels)
        if steps.transform is None and model.info.detector:
            return decoding.letterboxed(image, steps)[0]
        if steps.transform is None:
            return decoding.centre_crop(image, steps, settings.resize)
        with blame(f"The model's preprocessing of {path_of(index)}"):
            return steps.transform(image)

    def load(seed: int | None, index: int) -> tuple[Any, int]:
        for candidate in range(index, index + min(len(files), 50)):
            candidate %= len(files)
            try:
                return read(candidate, seed), candidate
            except decoding.UNREADABLE as error:
                if seed is None:
                    raise unreadable([path_of(candidate)]) from error
                # In training, one bad file must not cost the run: the next image stands in.
                if (note := f"Skipped the unreadable image {path_of(candidate)}.") not in notes and len(notes) < 20:
                    notes.append(note)
                    print(printable(note), file=sys.stderr)
        raise unreadable([path_of(index)])

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, torch.Tensor | None]:
        images, used = zip(*in_threads(partial(load, seed), indices, is_slow=min(steps.size) > 64), strict=True)
        targets = None if labels is None else torch.from_numpy(labels[list(used)])
        if not torch.is_tensor(images[0]):
            return steps.normalise(np.stack(images)), targets
        if steps.pad and len({image.shape for image in images}) > 1:
            with blame("The model's image processor"):
                return steps.pad([decoding.open_image(path_of(index), steps.channels) for index in used]), targets
        return torch.stack(images), targets

    def checksum() -> int:
        return zlib.crc32(np.array([path_of(i).stat().st_size for i in range(len(files))]).data, zlib.crc32(files.data))

    checked = range(0, len(files), ceil(len(files) / _MAX_CHECKED))
    if broken := [path for path in map(path_of, checked) if not decoding.has_header(path)]:
        raise unreadable(broken)
    return Data(
        str(folder),
        len(files),
        fetch,
        batch_size=batch_size_for(3 * steps.size[0] * steps.size[1]),
        targets=None if labels is None else torch.from_numpy(labels),
        classes=classes.names,
        guesses_classes=classes.is_guessed,
        guesses_scale=not steps.is_recorded,
        augments=augments,
        checksum=checksum,
        notes=notes,
    )


def image_names(folder: Path, subfolder: str, unused: list[str]) -> Iterator[str]:
    """The other files' names go to `unused`."""
    for name in names_under(folder, subfolder):
        if name.lower().endswith(decoding.SUFFIXES):
            yield name
        elif name.lower().endswith(decoding.OTHER_SUFFIXES):
            raise InputError(f"prunecli cannot read images such as {folder / name}. Convert them to PNG or JPEG.")
        else:
            unused.append(name)


def unreadable(paths: Sequence[Path]) -> InputError:
    return InputError(f"Cannot read the image {some_of(list(map(str, paths)))}. Remove or replace it.")
