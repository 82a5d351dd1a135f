"""The tutorial's model and data: a small 1-D network built from a cfg list, and generated signals."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


class SignalNet(nn.Module):
    """For signals of shape (batch, 1, 60). A number in `cfg` is a convolution, and "A" an average pool."""

    def __init__(self, cfg=(6, "A", 16, "A"), classes=2):
        super().__init__()
        layers, channels, length = [], 1, 60
        for entry in cfg:
            if entry == "A":
                layers.append(nn.AvgPool1d(3, stride=1))
            else:
                layers += [nn.Conv1d(channels, entry, 3), nn.BatchNorm1d(entry), nn.ReLU()]
                channels = entry
            length -= 2
        self.feature = nn.Sequential(*layers)
        self.hidden = nn.Sequential()
        for inputs, outputs in ((channels * length, 512), (512, 256), (256, 128)):
            self.hidden.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(0.2)])
        self.out = nn.Linear(128, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(self.hidden(self.feature(x).view(len(x), -1)))


def make_signals(count: int, seed: int) -> TensorDataset:
    """Noisy waves of any frequency and phase: sines are class 0, and sawtooths class 1."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    frequency, phase = torch.rand(2, count, 1, generator=generator)
    cycles = (2 + 3 * frequency) * torch.linspace(0, 1, 60) + phase
    waves = torch.where(labels[:, None] == 0, torch.sin(2 * torch.pi * cycles), 2.4 * (cycles % 1) - 1.2)
    return TensorDataset((waves + 0.5 * torch.randn(count, 60, generator=generator))[:, None], labels)


def train_set() -> TensorDataset:
    return make_signals(8000, seed=0)


def val_set() -> TensorDataset:
    return make_signals(2000, seed=1)
