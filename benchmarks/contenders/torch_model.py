"""A workload's model in PyTorch, with images in channels-last memory."""

import torch
from torch import nn
from workloads import Conv, Dense, Dropout, Pool, Recurrent, Residual


class Block(nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        first, second = (nn.LazyConv2d(channels, 3, step, 1, bias=False) for step in (stride, 1))
        self.inner = nn.Sequential(first, nn.BatchNorm2d(channels), nn.ReLU(), second, nn.BatchNorm2d(channels))
        self.shortcut = nn.LazyConv2d(channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.inner(x) + self.shortcut(x))


class LastOutput(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


class Model(nn.Module):
    """Takes (batch, height, width, channels), as the data is stored."""

    def __init__(self, workload):
        super().__init__()
        self.convolutional, self.dense, self.layers = nn.Sequential(), nn.Sequential(), {}
        part = self.convolutional
        for index, layer in enumerate(workload.layers):
            match layer:
                case Conv(channels, size, same):
                    self.layers[index] = nn.LazyConv2d(channels, size, padding=size // 2 if same else 0)
                    part.extend([self.layers[index], nn.ReLU()])
                case Pool(size):
                    part.append(nn.MaxPool2d(size))
                case Dropout(rate):
                    part.append(nn.Dropout(rate))
                case Residual(channels, stride):
                    part.append(Block(channels, stride))
                case Recurrent(width):
                    self.dense.append(LastOutput(workload.input_shape[-1], width, batch_first=True))
                case Dense(width):
                    part, self.layers[index] = self.dense, nn.LazyLinear(width)
                    part.extend([self.layers[index], nn.ReLU()])
        del self.dense[-1]
        self(torch.zeros(1, *workload.input_shape))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        if x.ndim == 4:
            x = self.convolutional(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)
        return self.dense(x)
