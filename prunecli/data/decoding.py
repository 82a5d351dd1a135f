"""Reading an image file as a viewer shows it, and cutting it to size."""

from math import ceil, exp, log, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from prunecli.data.preprocessing import Preprocessing, Size
from prunecli.errors import InputError

SUFFIXES = tuple(".jpg .jpeg .jpe .jfif .png .apng .bmp .webp .avif .jp2 .tif .tiff .ppm .pgm .pbm .pnm .gif".split())
OTHER_SUFFIXES = tuple(".heic .heif .jxl .dcm .exr .hdr .dng .cr2 .nef .arw .svg .psd .tga .nii .nii.gz".split())
# Once Ultralytics is imported, Pillow looks for a HEIF plug-in when it cannot read a file.
UNREADABLE = (OSError, ValueError, SyntaxError, ImportError, Image.DecompressionBombError)
_SMALLEST_CROP = 0.5  # of the area: milder than training from scratch, since the runs are short
_GREY = 114  # as YOLO pads
Box = tuple[float, float, float, float]


def has_header(path: Path) -> bool:
    try:
        with Image.open(path) as file:
            _require_known_range(file, path)
    except UNREADABLE:
        return False
    return True


def _require_known_range(file: Image.Image, path: Path) -> None:
    if file.mode == "F" or (file.mode == "I" and file.format == "TIFF"):
        raise InputError(
            f"{path} has float, signed or 32-bit pixels, and does not say which value is white. "
            "Save the images with 8 or 16 bits, or the model's own inputs as .npz."
        )


def open_image(path: Path, channels: int, for_crop_of: Size | None = None) -> Image.Image:
    mode = "RGB" if channels == 3 else "L"
    with Image.open(path) as file:
        _require_known_range(file, path)
        if for_crop_of:  # a large JPEG decodes several times faster at the scale that the crop needs
            side = ceil(max(for_crop_of) / sqrt(_SMALLEST_CROP))
            file.draft(mode, (side, side))
        ImageOps.exif_transpose(file, in_place=True)
        if file.mode.startswith("I"):  # converting would clip 16-bit pixels, not scale them
            return Image.fromarray((np.asarray(file) // 257).astype(np.uint8)).convert(mode)
        return file.convert(mode)


def random_box(image: Image.Image, size: Size, generator: np.random.Generator) -> tuple[Box, bool]:
    """What to cut out for training, and whether to flip it."""
    height, width = size
    area = generator.uniform(_SMALLEST_CROP, 1) * image.width * image.height
    ratio = exp(generator.uniform(-1, 1) * log(4 / 3))
    across = min(sqrt(area * ratio * width / height), image.width)
    down = min(sqrt(area / ratio * height / width), image.height)
    left, top = generator.uniform(0, image.width - across), generator.uniform(0, image.height - down)
    return (left, top, min(left + across, image.width), min(top + down, image.height)), generator.random() < 0.5


def resized(image: Image.Image, size: Size, interpolation: str, box: Box | None = None, flips: bool = False) -> Any:
    """An array of shape (height, width, channels)."""
    pixels = np.asarray(image.resize(size[::-1], Image.Resampling[interpolation.upper()], box))
    return (pixels[:, ::-1] if flips else pixels).reshape(*size, -1)


def letterboxed(
    image: Image.Image, steps: Preprocessing, generator: np.random.Generator | None = None
) -> tuple[Any, Box]:
    """The whole image on a grey ground, and its left, top, width and height as shares of that. A generator scales
    and moves it at random."""
    height, width = steps.size
    scale = min(width / image.width, height / image.height) * (generator.uniform(0.75, 1.25) if generator else 1)
    across, down = (max(round(side * scale), 1) for side in image.size)
    shift = generator.uniform(-0.1, 0.1, 2) if generator else (0, 0)
    left, top = int((width - across) / 2 + shift[0] * width), int((height - down) / 2 + shift[1] * height)
    ground = Image.new(image.mode, (width, height), (_GREY,) * steps.channels)
    ground.paste(image.resize((across, down), Image.Resampling[steps.interpolation.upper()]), (left, top))
    return np.asarray(ground).reshape(height, width, -1), (left / width, top / height, across / width, down / height)


def centre_crop(image: Image.Image, steps: Preprocessing, shorter_side: int | None) -> Any:
    """The same shape, for a model whose library has no transform for this size."""
    height, width = steps.size
    scaled = [int((shorter_side or height) * side / min(image.size)) for side in image.size]
    size = (scaled[0], scaled[1]) if shorter_side or height == width else (width, height)
    image = image.resize(size, Image.Resampling[steps.interpolation.upper()])
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return np.asarray(image.crop((left, top, left + width, top + height))).reshape(height, width, -1)
