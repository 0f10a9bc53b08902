"""Shapes other than the workloads', for the sweep. Their data is noise."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from workloads import ADAM, SGD, LeNet, Recurrent, Transformer, Workload, conv_norm, resnet, tiny


def noise(*shape: int, rows: int = 4096) -> Callable[[], tuple]:
    return lambda: (torch.randn(rows, *shape), torch.randint(10, [rows]))


def tokens(length: int, *labels: int) -> Callable[[], tuple]:
    return lambda: (torch.randint(31, [4096, length]), torch.randint(31, [4096, *labels]))


def perceptron(*widths: int) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        layers = [x for pair in pairwise([*widths, 10]) for x in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    return build


def classifier(channels: int, *layers: nn.Module) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def pointwise() -> nn.Module:
    layers = [x for pair in pairwise([24, 96, 40, 120]) for x in (nn.Conv2d(*pair, 1), nn.ReLU())]
    return classifier(120, *layers)


def depthwise() -> nn.Module:
    layers = [nn.Conv2d(48, 48, size, 1, size // 2, groups=48) for size in (3, 5, 3)]
    return classifier(48, *(x for layer in layers for x in (layer, nn.ReLU())))


def separable() -> nn.Module:
    layers = [conv_norm(3, 32, 3, 2), nn.ReLU6()]
    for inputs, outputs, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1)):
        layers += nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs), nn.BatchNorm2d(inputs)
        layers += nn.ReLU6(), conv_norm(inputs, outputs, 1), nn.ReLU6()
    return classifier(128, *layers)


def odd_convolutions() -> nn.Module:
    layers = nn.Conv2d(5, 13, 7, 2, 3), nn.Tanh(), nn.Conv2d(13, 27, (3, 5), dilation=2), nn.SiLU()
    return classifier(33, *layers, nn.Conv2d(27, 33, 3, groups=3))


def wide_convolutions() -> nn.Module:
    """6.2 million parameters."""
    widths = pairwise([3, 128, 256, 512, 512])
    layers = [x for pair in widths for x in (conv_norm(*pair, 3), nn.ReLU(), nn.MaxPool2d(2))]
    return classifier(512, *layers, conv_norm(512, 512, 3))


def long_attention() -> nn.Module:
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(31, 128), layer, nn.Flatten(), nn.Linear(128 * 128, 31))


IMAGES = noise(3, 32, 32)
LARGE = perceptron(1024, 1792, 1792)  # 5.1 million parameters

# The name's last two numbers are the members and the batch size.
SHAPES = {
    f"{name}:{members}x{batch}": Workload(members, build, data, batch, *optimizer)
    for name, build, data, optimizer, sizes in [
        ("tiny", tiny, noise(16), ADAM, [(1, 1), (1, 1024), (10_000, 32)]),
        (
            "odd-mlp",
            perceptron(101, 257, 67),
            noise(101),
            ADAM,
            [(1, 1), (3, 7), (8, 37), (1, 1024)],
        ),
        ("5M-mlp", LARGE, noise(1024), SGD, [(1, 1), (1, 4), (1, 32), (1, 1024), (4, 128)]),
        ("lenet", LeNet, IMAGES, SGD, [(1, 1), (1, 3), (4, 9), (1, 1024)]),
        ("resnet", resnet, IMAGES, SGD, [(1, 1), (1, 4), (1, 7), (1, 17), (1, 256)]),
        ("1x1", pointwise, noise(24, 16, 16), SGD, [(1, 1), (1, 32), (1, 256)]),
        ("depthwise", depthwise, noise(48, 16, 16), SGD, [(1, 1), (1, 32), (1, 256)]),
        ("separable", separable, IMAGES, SGD, [(1, 2), (4, 32)]),
        ("odd-conv", odd_convolutions, noise(5, 37, 41), ADAM, [(1, 1), (1, 5), (3, 50)]),
        ("6M-conv", wide_convolutions, IMAGES, SGD, [(1, 1), (1, 8), (1, 64)]),
        ("transformer", Transformer, tokens(16), ADAM, [(1, 1), (1, 1024)]),
        ("attention", long_attention, tokens(128), ADAM, [(1, 1), (1, 16)]),
        ("lstm", Recurrent, tokens(32, 32), ADAM, [(1, 1), (1, 512)]),
    ]
    for members, batch in sizes
}
