"""Boxes in Ultralytics' layout: `data.yaml`, and for `images/a.jpg` a `labels/a.txt` with a box on each line."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from prunecli.data import decoding
from prunecli.data.classes import class_list
from prunecli.data.columns import plain_name
from prunecli.data.files import files_checksum, in_threads
from prunecli.data.images import image_names, unreadable
from prunecli.data.preprocessing import preprocessing_for
from prunecli.data.request import Request
from prunecli.data.source import Data, Indices, batch_size_for, checksum_of
from prunecli.data.tables import not_utf8
from prunecli.errors import InputError, some_of

_MAX_BYTES = 1 << 20
_LEAST_VISIBLE = 0.25  # of a box's area, for it to stay after a random crop


def read_boxes(request: Request) -> Data:
    """A target is a dict for each image: `labels`, and `boxes` as corners, in shares of the model's input."""
    model, settings = request.model, request.settings
    described = _description(request.path)
    files = list(_images(request, described))
    if not files:
        raise InputError(f"{request.path} lists no images. Check its paths.")
    is_labelled = request.wants_labels and model.info.detector is not None
    rows = [_read_labels(path) for path in files] if is_labelled else []
    if is_labelled and not any(map(len, rows)):
        raise InputError(f"No image of {request.path} has boxes. {_label_path(files[0])} should hold the first one's.")
    classes = _classes(request, described, rows) if is_labelled else None
    steps = preprocessing_for(model, settings)
    augments = settings.augment is not False

    def load(seed: int | None, index: int) -> tuple[Any, Any]:
        try:
            image = decoding.open_image(files[index], steps.channels)
        except decoding.UNREADABLE as error:
            raise unreadable([files[index]]) from error
        generator = np.random.default_rng([seed, index]) if seed is not None and augments else None
        labels, boxes = np.split(rows[index] if rows else np.empty((0, 5), np.float32), [1], 1)
        if generator:
            image, boxes = _varied(image, boxes, generator)
        pixels, (left, top, across, down) = (
            (image, (0, 0, 1, 1)) if steps.pad else decoding.letterboxed(image, steps, generator)
        )
        boxes = boxes * ([across, down] * 2) + [left, top] * 2
        inside = boxes.clip(0, 1)
        stays = _areas(inside) > _LEAST_VISIBLE * _areas(boxes)
        if classes is None:
            return pixels, None
        return pixels, {
            "boxes": torch.from_numpy(inside[stays]).float(),
            "labels": classes[labels[stays, 0].astype(int)],
        }

    def fetch(indices: Indices, seed: int | None) -> tuple[Any, Any]:
        images, targets = zip(*in_threads(partial(load, seed), indices), strict=True)
        return steps.pad(images) if steps.pad else steps.normalise(np.stack(images)), list(targets) if rows else None

    data = Data(str(request.path), len(files), fetch, checksum=partial(files_checksum, files, checksum_of(rows)))
    size = 4 if steps.pad else min(batch_size_for(3 * steps.size[0] * steps.size[1]), 32)
    return replace(data, batch_size=size, task="detection" if rows else None, augments=augments and not steps.pad)


def _areas(boxes: NDArray[Any]) -> Any:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _varied(image: Image.Image, boxes: NDArray[Any], generator: np.random.Generator) -> tuple[Image.Image, Any]:
    for change in (ImageEnhance.Brightness, ImageEnhance.Color):
        image = change(image).enhance(generator.uniform(0.7, 1.3))
    if generator.random() < 0.5:
        return image, boxes
    return ImageOps.mirror(image), boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]


def _description(path: Path) -> Mapping[str, Any]:
    """Its `download` key holds code, which is never run."""
    try:
        described = yaml.safe_load(path.read_bytes()) if path.stat().st_size <= _MAX_BYTES else None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(
            f"{path} is not valid YAML in UTF-8 ({str(error).partition(chr(10))[0]}). Correct it."
        ) from None
    if not isinstance(described, dict) or not described.keys() & {"train", "val"}:
        raise InputError(f"{path} is not a data.yaml of at most 1 MB with `train`, `val` and `names`. Check the path.")
    return described


def _images(request: Request, described: Mapping[str, Any]) -> Iterator[Path]:
    """A part is a folder, a file that lists images, or a list of either."""
    key, home = "val" if request.role == "val" else "train", request.path.parent
    key = key if described.get(key) or request.wants_labels else "val"
    if not (parts := described.get(key)):
        raise InputError(f"{request.path} has no `{key}`. Add the folder of those images.")
    root = Path(str(described.get("path") or "")).expanduser()
    for part in (str(own).replace("\\", "/") for own in (parts if isinstance(parts, list) else [parts])):
        # The data set may have moved with its file, and Roboflow writes ../train for a folder beside it.
        places = [home / root / part, root / part, home / part, home / part.removeprefix("../")]
        if (found := next((place for place in places if place.exists()), None)) is None:
            raise InputError(f"{request.path} names {places[0]} for `{key}`, which does not exist. Check its `path`.")
        if found.is_dir():
            yield from (found / name for name in image_names(found, "", []))
        else:
            yield from (found.parent / line.strip() for line in _lines(found) if line.strip())


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error


def _label_path(image: Path) -> Path:
    before, found, after = image.absolute().as_posix().rpartition("/images/")
    return Path(f"{before}/labels/{after}" if found else after).with_suffix(".txt")


def _read_labels(image: Path) -> NDArray[np.float32]:
    """[boxes, 5]: the class and the corners. An image without a file shows nothing, and a polygon gives its bounds."""
    path, rows = _label_path(image), []
    for number, line in enumerate(_lines(path) if path.is_file() else (), 1):
        try:
            values = np.array(line.split(), float)
        except ValueError:
            values = np.full(1, np.nan)
        is_shape = len(values) >= 5 and len(values) % 2 and values[0] == abs(round(np.nan_to_num(values[0])))
        if len(values) and not (is_shape and (abs(values[1:] - 0.5) <= 0.51).all()):
            raise InputError(f"{path}, line {number}: expected `class x y width height`, with sizes from 0 to 1.")
        if len(values):
            points = values[1:].reshape(-1, 2)
            points = points[0] + np.outer([-0.5, 0.5], points[1]) if len(points) == 2 else points
            rows.append([values[0], *points.min(0), *points.max(0)])
    return np.unique(np.array(rows, np.float32).reshape(-1, 5), axis=0)


def _classes(request: Request, described: Mapping[str, Any], rows: Sequence[NDArray[Any]]) -> torch.Tensor:
    """The model's label for each of the data's classes: by name, else in order if they are as many."""
    listed, given = described.get("names"), request.settings.classes
    listed = dict(enumerate(listed)) if isinstance(listed, list) else listed if isinstance(listed, dict) else {}
    names = {int(label): plain_name(str(name)) for label, name in listed.items() if str(label).isdecimal()}
    own = {name: label for label, name in enumerate(class_list(given))} if given else request.model.labels
    known, largest = {plain_name(name): label for name, label in own.items()}, int(np.concatenate(rows)[:, 0].max())
    if largest >= len(names) or names.keys() != set(range(len(names))):
        raise InputError(f"{request.path} has boxes of class {largest}, but its `names` are not 0 to that. List all.")
    if not (unknown := [name for name in names.values() if name not in known]):
        return torch.tensor([known[names[label]] for label in range(len(names))])
    assert request.model.info.detector is not None
    outputs = request.model.info.detector.classes
    is_reordered = any(known.get(name, label) != label for label, name in zip(outputs, names.values(), strict=False))
    if len(outputs) != len(names) or is_reordered:
        raise InputError(
            f"The model's {len(outputs)} classes do not match the {len(names)} of {request.path}: it has no "
            f"{some_of(unknown, 3)}. Give its names in output order with --classes, or use data of its own classes."
        )
    return torch.tensor(outputs)
