"""Encoders from NCHW images to vectors. Each has its output's `width`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents.backend.onednn.sequential import FusedSequential, flatten_maps
from parl_agents.errors import InputError
from parl_agents.models.layers import convolution, linear

Shape = tuple[int, int, int]


class ConvEncoder(nn.Layer):
    """Convolutions given as (filters, kernel, stride), then one linear layer; all rectified."""

    def __init__(
        self, shape: Shape, convolutions: Sequence[Shape], width: int, layer_norm: bool = False, pad: int = 0
    ) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.convolutions = nn.Sequential()
        for filters, kernel, stride in convolutions:
            rows, columns = rows + 2 * pad, columns + 2 * pad
            if min(rows, columns) < kernel:
                raise InputError(
                    f"Images of {shape[1]}x{shape[2]} are too small for this encoder. "
                    "Set encoder=small, or a larger frame_size."
                )
            self.convolutions.append(convolution(channels, filters, kernel, stride, pad))
            channels, rows, columns = filters, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
        self.linear = linear(channels * rows * columns, width)
        self._layer_norm, self.width = layer_norm, width

    def forward(self, images: Tensor) -> Tensor:
        ending = [] if self._layer_norm else [F.relu]
        x = FusedSequential(self.convolutions, flatten_maps, self.linear, *ending)(images)
        return F.relu(0.5 * F.layer_norm(x, [self.width])) if self._layer_norm else x


def small(shape: Shape) -> ConvEncoder:
    """Two convolutions and a normalised layer of 256, made for 42x42 frames on a CPU."""
    return ConvEncoder(shape, [(16, 4, 2), (32, 4, 2)], 256, layer_norm=True)


def nature(shape: Shape) -> ConvEncoder:
    """The network of Mnih et al. (2015), made for 84x84 frames."""
    return ConvEncoder(shape, [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512)


def grid(shape: Shape) -> ConvEncoder:
    """Two 3x3 convolutions that skip no cell, and a normalised layer of 128. Small boards are padded."""
    return ConvEncoder(shape, [(16, 3, 1), (32, 3, 1)], 128, layer_norm=True, pad=int(min(shape[1:]) < 7))


class ResNet(nn.Layer):
    """The 15-layer network of IMPALA (Espeholt et al., 2018, figure 3)."""

    width = 256

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.stages = nn.Sequential()
        for filters in (16, 32, 32):
            entry = convolution(channels, filters, 3, 1, 1, relu=False, gain=1.0)
            self.stages.append(
                nn.Sequential(entry, nn.MaxPool2D(3, 2, 1), _Residual(filters), _Residual(filters))
            )
            channels, rows, columns = filters, (rows + 1) // 2, (columns + 1) // 2
        self.linear = linear(channels * rows * columns, self.width)

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(self.linear(F.relu(flatten_maps(self.stages(images)))))


class _Residual(nn.Layer):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.inner = convolution(channels, channels, 3, 1, 1)
        self.outer = convolution(channels, channels, 3, 1, 1, relu=False, gain=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.outer(self.inner(F.relu(x)))


IMAGE_ENCODERS: dict[str, Callable[[Shape], nn.Layer]] = {
    "small": small,
    "nature": nature,
    "resnet": ResNet,
}
