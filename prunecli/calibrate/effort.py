"""What each `--effort` spends. Everything is counted in work, so no result depends on the clock."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    name: str
    rounds: int  # of ADMM
    rows_per_column: int  # that are sampled for a layer's Hessian
    sample_multiple: int  # of the usual number, where the data has them; they take the place of views and passes
    image_views: int  # the most variations of each sample, itself included
    text_views: int
    passes: int  # of gradient steps over the samples for each block, or one for each view if those are more
    distilling_passes: int  # the same for the whole model, each on a fresh view
    drawn_share: float  # of the synthetic images for a large model; the rest are crops of those
    inversion_steps: int  # on each


EFFORTS = {
    "fast": Effort("fast", 9, 12, 1, 1, 1, 0, 0, 1 / 8, 16),
    "default": Effort("default", 18, 32, 1, 12, 3, 3, 0, 3 / 8, 24),
    "best": Effort("best", 36, 48, 4, 16, 8, 8, 12, 1 / 3, 36),
}
