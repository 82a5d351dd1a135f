"""What each `--effort` spends. Everything is counted in work, so no result depends on the clock."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    name: str
    rounds: int  # of ADMM
    rows: int  # that a layer's statistics take for each of its inputs
    views: int  # of each image: itself, and random crops and flips
    passes: int  # of gradient steps over all views, for each block
    distilling_passes: int  # the same for the whole model, on fresh views
    samples: int  # taken by default
    tokens: int  # the same for windows of text


import os

EFFORTS = {
    "fast": Effort("fast", 16, 12, 1, 0, 0, 256, 16_384),
    "default": Effort("default", 24, 16, 4, 5, 0, 256, 16_384),
    "x": Effort("x", *eval(os.environ.get("X", "24,16,1,0,0")), 256, 16384),
    "best": Effort("best", 48, 32, 4, 4, 12, 1024, 65_536),
}
