"""Images with a mask each, in two folders side by side. A model of two images has a folder for each."""

import re
from collections.abc import Sequence
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from prunecli.data import decoding
from prunecli.data.array_files import parameters_of
from prunecli.data.files import files_checksum, in_threads, subfolder
from prunecli.data.images import image_names, unreadable
from prunecli.data.padding import IGNORED
from prunecli.data.preprocessing import preprocessing_for
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices, batch_size_for
from prunecli.errors import InputError

_IMAGES = ("images", "image", "imgs", "img", "JPEGImages")
_MASKS = ("masks", "mask", "labels", "label", "annotations", "segmentation", "segmentations", "gt", "SegmentationClass")
_PAIRS = (("A", "B"), ("before", "after"), ("t1", "t2"), ("left", "right"))
_MARK = re.compile(r"[_.-](mask|label|labels|seg|segmentation|gt)$", re.IGNORECASE)
_INSPECTED = 200


class Layout(NamedTuple):
    inputs: Sequence[Path]
    masks: Path | None


def find_layout(request: Request) -> Layout | None:
    """None for a folder of another kind."""
    folder, given, needed = request.path, request.columns, parameters_of(request.model.module)[1]
    masks = subfolder(folder, [given["label"]] if "label" in given else _MASKS)
    choices = [[given.get(name, name) for name in needed], *(pair for pair in _PAIRS if len(needed) == 2)]
    for names in choices if len(needed) > 1 else [[name] for name in (given.get("x"), *_IMAGES) if name and masks]:
        if all(inputs := [subfolder(folder, [name]) for name in names]):
            return Layout(list(filter(None, inputs)), masks)
    return None


def read_masked(request: Request, layout: Layout) -> Data:
    model, settings, notes = request.model, request.settings, list[str]()
    folders = [*layout.inputs, *([layout.masks] if layout.masks and request.wants_labels else [])]
    listings = [{_MARK.sub("", n.rpartition(".")[0]): own / n for n in image_names(own, "", [])} for own in folders]
    is_labelled = len(folders) > len(layout.inputs)
    stems = [stem for stem in listings[0] if all(stem in listing for listing in listings)]
    if not stems:
        raise InputError(f"No image in {folders[0]} has one of the same name in {folders[-1]}. Check the names.")
    if lone := len(listings[0]) - len(stems):
        notes.append(f"{lone} images in {folders[0]} have none of their name in {folders[-1]}, and were not read.")
    samples = [[listing[stem] for listing in listings] for stem in stems]
    steps = preprocessing_for(model, settings)
    augments = settings.augment if settings.augment is not None else min(steps.size) > 64
    classes = _label_table(request, [paths[-1] for paths in samples], steps.skips_background) if is_labelled else None

    def load(seed: int | None, index: int) -> list[Any]:
        """Each file is cut and flipped alike. Without a seed, it is scaled whole."""
        paths = samples[index]
        try:
            images = [decoding.open_image(path, steps.channels) for path in paths[: len(layout.inputs)]]
        except decoding.UNREADABLE as error:
            raise unreadable(paths[: len(layout.inputs)]) from error
        images += [_open_mask(paths[-1])] if is_labelled else []
        if len({image.size for image in images}) > 1:
            raise InputError(f"{paths[0]} and {paths[-1]} differ in size. Save them at one size.")
        box, flips = None, False
        if seed is not None and augments:
            box, flips = decoding.random_box(images[0], steps.size, np.random.default_rng([seed, index]))
        filters = [steps.interpolation] * len(layout.inputs) + ["nearest"] * is_labelled
        return [
            decoding.resized(image, steps.size, own, box, flips) for image, own in zip(images, filters, strict=True)
        ]

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, torch.Tensor | None]:
        parts = list(map(np.stack, zip(*in_threads(partial(load, seed), indices), strict=True)))
        inputs = tuple(map(steps.normalise, parts[: len(layout.inputs)]))
        targets = None if classes is None else torch.from_numpy(classes[parts[-1][..., 0]])
        return inputs if len(inputs) > 1 else inputs[0], targets

    return Data(
        str(request.path),
        len(samples),
        fetch,
        batch_size=min(batch_size_for(6 * steps.size[0] * steps.size[1]), 32),
        guesses_scale=not steps.is_recorded,
        augments=augments and len(layout.inputs) == 1,
        checksum=partial(files_checksum, [path for paths in samples for path in paths]),
        notes=notes,
    )


def _open_mask(path: Path) -> Image.Image:
    """Its class numbers: a palette's indices, or grey values."""
    try:
        with Image.open(path) as file:
            is_lossy = file.format == "JPEG"
            ImageOps.exif_transpose(file, in_place=True)
            values = np.asarray(file).reshape(file.height, file.width, -1)
    except decoding.UNREADABLE as error:
        raise unreadable([path]) from error
    if is_lossy or (values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any()) or values.dtype.kind == "f":
        raise InputError(f"{path} holds colours or is a JPEG. Save each mask as a PNG of class numbers.")
    return Image.fromarray(values[..., 0].astype(np.int32).clip(0, 65535))


def _label_table(request: Request, masks: Sequence[Path], skips_background: bool) -> Any:
    """From a mask's value to its label. 255 is ignored, unless the masks hold nothing but 0 and 255."""
    table, ignored = np.arange(1 << 16), request.settings.ignore_label
    some = masks[:: ceil(len(masks) / _INSPECTED)]
    if ignored is None and all(np.isin(np.asarray(_open_mask(path)), (0, 255)).all() for path in some):
        table[255] = 1
        return table
    if skips_background:  # as the model's own processor does
        table = np.where(table == 0, IGNORED, table - 1)
    if ignored is not None or len(request.model.labels) <= 255:
        table[255 if ignored is None else ignored] = IGNORED
    return table
