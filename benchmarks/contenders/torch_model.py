"""A workload's model in PyTorch, with images in channels-last memory."""

import torch
from torch import nn
from workloads import Conv, Dense, Dropout, Pool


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
