"""New inputs from the few that there are. The dense model says what each should give, so none has to make sense.

A layer has far more weights than a few hundred samples can settle, and fits those samples alone unless they vary.
"""

import numpy as np
import torch

_TINT = 0.15
_PHRASE, _SWAPPED = 32, 0.4  # in tokens, and the share of them


def varied_images(images: torch.Tensor, generator: np.random.Generator) -> torch.Tensor:
    """Tint each image, and paste a part of another into it."""
    count, channels, *sides = images.shape
    tints = torch.from_numpy(np.eye(channels) + generator.normal(0, _TINT, (count, channels, channels))).to(images)
    images = (tints @ images.flatten(2)).view(images.shape)
    lengths = [int(side * generator.uniform(0.3, 0.8)) for side in sides]
    starts = [generator.integers(side - length + 1) for side, length in zip(sides, lengths, strict=True)]
    box = (
        slice(None),
        slice(None),
        *(slice(start, start + length) for start, length in zip(starts, lengths, strict=True)),
    )
    images[box] = images.roll(1, 0)[box]
    return images


def varied_text(windows: torch.Tensor, generator: np.random.Generator) -> torch.Tensor:
    """Shuffle the phrases, and swap some tokens for others of the vocabulary, which lists the common ones first."""
    tokens = np.roll(windows.numpy().ravel(), generator.integers(_PHRASE))
    phrases = np.array_split(tokens, max(len(tokens) // _PHRASE, 1))
    tokens = np.concatenate([phrases[index] for index in generator.permutation(len(phrases))])
    is_swapped = generator.random(len(tokens)) < _SWAPPED
    tokens[is_swapped] = tokens.max() * generator.random(is_swapped.sum()) ** 2
    varied = torch.from_numpy(tokens).view(windows.shape)
    if len(windows) > 1 and (windows[:, 0] == windows[0, 0]).all():  # a BOS token stays first
        varied[:, 0] = windows[:, 0]
    return varied
