"""A small 1-D network that is built from a cfg list, as in Network Slimming."""

import torch
from torch import nn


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
