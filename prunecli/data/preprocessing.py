"""From images to a model's input: by its library's own transform or processor, else as the spec says."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from prunecli.config.schema import DataSpec
from prunecli.errors import InputError
from prunecli.models.adapters import huggingface, timm, torchvision
from prunecli.models.model import Model
from prunecli.usercode import blame, require_package

Size = tuple[int, int]  # height and width
Normalise = Callable[[NDArray[Any]], torch.Tensor]  # from bytes of shape (batch, height, width, channels)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Preprocessing:
    channels: int
    size: Size
    interpolation: str
    normalise: Normalise  # for images that have their size already, as augmented ones do
    transform: Callable[[Any], torch.Tensor] | None = None  # the library's whole way from a Pillow image
    pad: Callable[[Sequence[Any]], Mapping[str, torch.Tensor]] | None = None  # the same, for images of unequal sizes
    is_recorded: bool = True  # otherwise nothing says how the model's pixels are scaled
    skips_background: bool = False  # a segmenter whose classes start at a mask's 1


def preprocessing_for(model: Model, settings: DataSpec) -> Preprocessing:
    shape = model.shapes[0] if model.shapes and len(model.shapes[0]) == 4 else None
    size = (settings.size, settings.size) if settings.size else shape and (shape[2], shape[3])
    asked, channels = size if settings.size or model.has_given_shape else None, shape[1] if shape else 3
    with blame("Reading the model's image preprocessing"):
        if model.folder and any((model.folder / name).is_file() for name in _PROCESSOR_FILES):
            processor = huggingface.load_image_processor(model.folder)
            steps = _hugging_face(processor, settings, channels, asked or None)
            return replace(steps, skips_background=bool(getattr(processor, "do_reduce_labels", False)))
        if not size:
            raise InputError("The images' size is unknown. Add --input-shape, such as 1,3,224,224.")
        if recorded := timm.pretrained_cfg(model.module, model.config):
            return _timm(recorded, settings, channels, size)
        if model.info.library == "torchvision" and (preset := torchvision.preset(str(model.reference))):
            return _torchvision(preset, settings, channels, size, is_asked=bool(asked))
    if model.info.library == "transformers" and not _sets_scale(settings):
        raise InputError(
            "The model has no preprocessor_config.json to say how its images are scaled. "
            "Put that file beside it, or set data.mean and data.std in the spec."
        )
    middle = [0.5] if model.info.library == "diffusers" else None  # its images run from -1 to 1
    normalise = partial(_standardised, *_moments(settings, channels, middle, middle))
    is_recorded = _sets_scale(settings) or model.info.library in ("ultralytics", "diffusers")
    return Preprocessing(channels, size, settings.interpolation or "bilinear", normalise, is_recorded=is_recorded)


def _sets_scale(settings: DataSpec) -> bool:
    return bool(settings.mean or settings.std or settings.divide_by)


def _moments(
    settings: DataSpec, channels: int, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> tuple[list[float], list[float]]:
    """The spec's mean and deviation, else these, for pixels from 0 to 1."""
    mean, std, unit = settings.mean or mean or [0.0], settings.std or std or [1.0], (settings.divide_by or 255) / 255
    if channels not in (1, 3) or not {len(mean), len(std)} <= {1, channels}:
        raise InputError(f"Images have 1 or 3 channels, and this model takes {channels}. Check data.mean and data.std.")
    return [unit * value for value in mean], [unit * value for value in std]


def _standardised(mean: Sequence[float], std: Sequence[float], pixels: NDArray[Any]) -> torch.Tensor:
    batch = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().float()
    return batch.sub_(255 * torch.tensor(mean).view(-1, 1, 1)).div_(255 * torch.tensor(std).view(-1, 1, 1))


def _timm(recorded: Mapping[str, Any], settings: DataSpec, channels: int, size: Size) -> Preprocessing:
    library = require_package("timm.data", "vision")
    config = library.resolve_data_config(pretrained_cfg=recorded) | {"input_size": (channels, *size)}
    config["mean"], config["std"] = moments = _moments(settings, channels, config["mean"], config["std"])
    config["interpolation"] = settings.interpolation or config["interpolation"]
    if settings.resize:  # timm rounds down
        config["crop_pct"] = min(size) / (settings.resize + 1e-6)
    transform = library.create_transform(**config)
    return Preprocessing(channels, size, config["interpolation"], partial(_standardised, *moments), transform)


def _torchvision(preset: Any, settings: DataSpec, channels: int, size: Size, is_asked: bool) -> Preprocessing:
    transform = preset()
    moments = _moments(settings, channels, getattr(transform, "mean", None), getattr(transform, "std", None))
    normalise = partial(_standardised, *moments)
    if not hasattr(transform, "crop_size"):  # detectors and segmenters take any size, and a batch needs one
        return Preprocessing(channels, size, settings.interpolation or "bilinear", normalise)
    crop, resize = transform.crop_size[0], transform.resize_size[0]
    size = size if is_asked else (crop, crop)
    resized = [side * resize // crop for side in dict.fromkeys(size)]
    transform.crop_size, transform.resize_size = list(size), [settings.resize] if settings.resize else resized
    transform.mean, transform.std = moments
    transform.interpolation = type(transform.interpolation)(settings.interpolation or transform.interpolation)
    return Preprocessing(channels, size, transform.interpolation.value, normalise, transform)


def _hugging_face(processor: Any, settings: DataSpec, channels: int, asked: Size | None) -> Preprocessing:
    process = partial(processor, return_tensors="pt")

    def transform(image: Any) -> torch.Tensor:
        pixels: torch.Tensor = process(image)["pixel_values"][0]
        return pixels

    def rescale(pixels: NDArray[Any]) -> torch.Tensor:
        options = {"do_resize": False, "do_center_crop": False, "input_data_format": "channels_last"}
        batch: torch.Tensor = process(list(pixels), **options)["pixel_values"]
        return batch

    blank = require_package("PIL.Image", "vision").new("RGB" if channels == 3 else "L", (256, 256))
    *_, height, width = transform(blank).shape
    size, interpolation = asked or (height, width), settings.interpolation or "bicubic"
    if _sets_scale(settings):
        own = [getattr(processor, key, None) if processor.do_normalize else None for key in ("image_mean", "image_std")]
        return Preprocessing(channels, size, interpolation, partial(_standardised, *_moments(settings, channels, *own)))
    if size != (height, width) or settings.resize or settings.interpolation:
        return Preprocessing(channels, size, interpolation, rescale)
    return Preprocessing(channels, size, interpolation, rescale, transform, lambda images: dict(process(list(images))))
