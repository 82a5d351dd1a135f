"""Pictures and signals with the statistics of natural ones: the dead leaves model (Lee, Mumford and Huang 2001).

Shapes whose sizes follow a power law cover one another, and noise with a 1/f spectrum gives them texture.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch

_SHAPES, _CONTRAST = 60, 0.7


def drawn(shape: Sequence[int], generator: np.random.Generator) -> torch.Tensor:
    """[channels, *sides], mostly between 0 and 1. Without sides, independent numbers."""
    channels, *sides = shape
    if not sides:
        return torch.from_numpy(generator.normal(0.5, 0.25, channels)).float()
    # A scene has a few colours, which differ more in brightness than in hue.
    tint, spread = generator.normal(0, 0.08, channels), generator.uniform(0.02, 0.2) if channels == 3 else 0.25
    palette = generator.uniform(0.05, 0.9, (12, 1)) + tint + generator.normal(0, spread, (12, channels))
    picture = np.empty((*sides, channels), np.float32)
    picture[...] = palette[0]
    count = min(int(_SHAPES * generator.uniform(0.2, 1) ** 2), prod(sides) // 8 + 1)
    radii = max(sides) / 2 * np.arange(1, count + 1) ** (-1 / max(len(sides), 1.5))
    for radius in radii[np.argsort(np.arange(count) * generator.uniform(0.3, 1, count))]:
        centre = generator.uniform(0, sides)
        box = tuple(slice(max(int(at - 1.5 * radius), 0), int(at + 1.5 * radius) + 1) for at in centre)
        grid = np.stack(np.meshgrid(*(np.arange(n)[own] for n, own in zip(sides, box, strict=True)), indexing="ij"), -1)
        turn = np.linalg.qr(generator.normal(size=(len(sides),) * 2))[0] * generator.uniform(1, 2.5, len(sides))
        places = (grid - centre) @ turn / radius
        distance = abs(places).max(-1) if generator.random() < 0.5 else np.sqrt(np.square(places).sum(-1))
        cover = ((1 - distance) * radius * generator.uniform(0.2, 1)).clip(0, 1)[..., None]
        colour = palette[generator.integers(len(palette))] + generator.normal(0, 0.08) * places[..., :1]
        picture[box] += cover * (colour - picture[box])
    texture = _noise(1, sides, generator) + 0.3 * _noise(channels, sides, generator)
    textured = np.moveaxis(picture, -1, 0) + generator.uniform(0.02, 0.14) * texture
    return torch.from_numpy(0.45 + _CONTRAST * (textured - 0.45)).float()


def _noise(channels: int, sides: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    axes = tuple(range(1, len(sides) + 1))
    frequency = np.sqrt(
        sum(np.square(own) for own in np.meshgrid(*map(np.fft.fftfreq, sides), indexing="ij", sparse=True))
    )
    gains = np.maximum(frequency, 1 / max(sides)) ** (-generator.uniform(0.3, 0.6) * len(sides))
    noise = np.fft.ifftn(np.fft.fftn(generator.normal(size=(channels, *sides)), axes=axes) * gains, axes=axes).real
    return noise / noise.std().clip(1e-9)  # type: ignore[no-any-return]
