"""A workload's model in PyTorch."""

import torch
from torch import nn
from workloads import (
    NORM_EPSILON,
    NORM_GROUPS,
    BasicBlock,
    Conv,
    Dense,
    Dropout,
    GlobalAverage,
    Pool,
    Recurrent,
    Residual,
    Stem,
)


class Block(nn.Module):
    def __init__(self, inner, shortcut):
        super().__init__()
        self.inner = inner
        self.shortcut = shortcut

    def forward(self, x):
        return torch.relu(self.inner(x) + self.shortcut(x))


def batch_norm_block(channels, stride):
    first, second = (nn.LazyConv2d(channels, 3, step, 1, bias=False) for step in (stride, 1))
    inner = nn.Sequential(first, nn.BatchNorm2d(channels), nn.ReLU(), second, nn.BatchNorm2d(channels))
    return Block(inner, nn.LazyConv2d(channels, 1, stride) if stride > 1 else nn.Identity())


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(dim=(2, 3), keepdim=True)


class LastOutput(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


class Model(nn.Module):
    """Takes (batch, height, width, channels), as the data is stored. `layers` goes by the names of the Flax model."""

    def __init__(self, workload, channels_last=True):
        super().__init__()
        self.convolutional = nn.Sequential()
        self.dense = nn.Sequential()
        self.layers = {}
        self.channels_last = channels_last
        part = self.convolutional
        for index, layer in enumerate(workload.layers):
            name = f"layer{index}"
            match layer:
                case Conv(channels, size, same):
                    self.layers[name] = nn.LazyConv2d(channels, size, padding=size // 2 if same else 0)
                    part.extend([self.layers[name], nn.ReLU()])
                case Pool(size):
                    part.append(nn.MaxPool2d(size))
                case Dropout(rate):
                    part.append(nn.Dropout(rate))
                case Residual(channels, stride):
                    part.append(batch_norm_block(channels, stride))
                case Stem(channels):
                    part.extend([self.normed_convolution(channels, 3, 1, name), nn.ReLU()])
                case BasicBlock(channels, stride):
                    part.append(self.basic_block(channels, stride, name))
                case GlobalAverage():
                    part.append(Mean())
                case Recurrent(width):
                    self.dense.append(LastOutput(workload.input_shape[-1], width, batch_first=True))
                case Dense(width):
                    part = self.dense
                    self.layers[name] = nn.LazyLinear(width)
                    part.extend([self.layers[name], nn.ReLU()])
        del self.dense[-1]
        self(torch.zeros(1, *workload.input_shape))
        self.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)

    def normed_convolution(self, channels, size, stride, name):
        convolution = nn.LazyConv2d(channels, size, stride, size // 2, bias=False)
        norm = nn.GroupNorm(NORM_GROUPS, channels, NORM_EPSILON)
        self.layers |= {name: convolution, f"{name}_norm": norm}
        return nn.Sequential(convolution, norm)

    def basic_block(self, channels, stride, name):
        first = self.normed_convolution(channels, 3, stride, f"{name}_first")
        second = self.normed_convolution(channels, 3, 1, f"{name}_second")
        shortcut = self.normed_convolution(channels, 1, stride, f"{name}_shortcut") if stride > 1 else nn.Identity()
        return Block(nn.Sequential(first, nn.ReLU(), second), shortcut)

    def forward(self, x):
        if x.ndim == 4:
            images = x.permute(0, 3, 1, 2)
            images = images if self.channels_last else images.contiguous()
            x = self.convolutional(images).permute(0, 2, 3, 1).flatten(1)
        return self.dense(x)
