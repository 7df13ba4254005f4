"""Encoders turn a batch of observations into features [N, width]. Each has that `width` as an attribute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle.nn.functional as F
from gymnasium.spaces import Dict
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.layers import FusedSequential, flatten_maps
from parl_agents.errors import InputError, unknown
from parl_agents.models.layers import MLP, as_vectors, convolution, linear, side_by_side
from parl_agents.models.sets import AttentionEncoder
from parl_agents.settings.models import NetworkSettings

Shape = tuple[int, int, int]


def make_encoder(space: Any, settings: NetworkSettings, mlp: bool = True) -> Encoder | AttentionEncoder:
    """Make the encoder that `settings.encoder` names. `mlp` is as in `Encoder`."""
    if settings.encoder == "attention":
        return AttentionEncoder(space, settings)
    return Encoder(space, settings, mlp)


def split_critic_only(space: Any, critic_only: tuple[str, ...]) -> tuple[Any, Any]:
    """Split an observation space into what the actor may see, and the keys `critic_only` or None."""
    if not critic_only:
        return space, None
    keys = list(space.spaces) if isinstance(space, Dict) else []
    for key in critic_only:
        if key not in keys:
            raise unknown("key of a Dict observation in critic_only:", key, keys)
    if not (public := [(key, space[key]) for key in keys if key not in critic_only]):
        raise InputError("critic_only names the whole observation. Leave at least one key for the actor.")
    return Dict(public), Dict([(key, space[key]) for key in critic_only])


def without_keys(obs: Nest, keys: tuple[str, ...]) -> Nest:
    """Drop `keys` from a dict of observations. Without keys, `obs` may be of any form."""
    return {key: obs[key] for key in obs if key not in keys} if keys else obs


class Encoder(nn.Layer):
    """Encodes any observation space.

    Each image has a convolutional network of its own, and with `encoder=grid` so has each grid. All other
    fields, flat or one-hot, share an MLP. Without `mlp` they come out as they are.
    """

    def __init__(self, space: Any, settings: NetworkSettings, mlp: bool = True) -> None:
        super().__init__()
        self._fields = nests.leaves(spaces.as_nest(space))
        self._network_names = _image_encoder_names(space, settings.encoder)
        named = list(zip(self._fields, self._network_names, strict=True))
        self.pictures = nn.LayerList([_Image(field, name) for field, name in named if name])

        vectors = [field for field, name in named if not name]
        width = sum(map(spaces.width, vectors))
        self.has_only_images, self.may_be_zero = not vectors, not any(map(spaces.choices, vectors))
        self.mlp = MLP(width, settings.hidden_sizes, settings.activation) if mlp and vectors else None
        if self.mlp is not None and self.may_be_zero:
            self.mlp.spread_biases()
        self.width = sum(image.network.width for image in self.pictures)
        self.width += width if self.mlp is None else self.mlp.width

    def forward(self, obs: Nest) -> Tensor:
        networks, images, vectors = iter(self.pictures), [], []
        for x, field, name in zip(nests.leaves(obs), self._fields, self._network_names, strict=True):
            if name:
                images.append(next(networks)(x))
            else:
                vectors.append(as_vectors(field, x))
        return side_by_side(images + (vectors if self.mlp is None else [self.mlp(side_by_side(vectors))]))


def _image_encoder_names(space: Any, encoder: str) -> list[str | None]:
    """Name the convolutional network of each field of `space`, or give None for a field that has none."""
    fields = nests.leaves(spaces.as_nest(space))
    if encoder != "grid":
        names = [encoder if encoder != "mlp" and spaces.image_shape(field) else None for field in fields]
        if encoder in _IMAGE_ENCODERS and not any(names):
            raise InputError(f"encoder={encoder} is for images, and {space} has none. Set encoder=auto.")
        return names
    is_grid = spaces.is_grid if any(map(spaces.is_grid, fields)) else spaces.grid_shape
    if not any(map(is_grid, fields)):
        raise InputError(
            f"encoder=grid is for a 2-D or 3-D Box with 3 to 32 cells a side, and {space} has none. "
            "Set encoder=auto."
        )
    return ["grid" if is_grid(field) else "auto" if spaces.image_shape(field) else None for field in fields]


class _Image(nn.Layer):
    """Brings one field's images or grids into NCHW order, and applies the network called `name`."""

    def __init__(self, space: Any, name: str) -> None:
        super().__init__()
        shape = spaces.grid_shape(space) if name == "grid" else spaces.image_shape(space)
        assert shape is not None
        if name == "auto":
            name = "nature" if min(shape[1:]) >= 64 else "small"
        self.network = _IMAGE_ENCODERS[name](shape)
        self._channels_last = (spaces.planes_last if name == "grid" else spaces.channels_last)(space.shape)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            images = images.unsqueeze(1)
        return self.network(images.transpose([0, 3, 1, 2]) if self._channels_last else images)


class ConvEncoder(nn.Layer):
    """Convolutions, each given as (filters, kernel, stride), and then one linear layer, all with ReLUs."""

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
                    f"Images of shape {tuple(shape)}, read as (channels, rows, columns), are too small for "
                    "this encoder. Set encoder=small, or a larger frame_size."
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
    """Make two convolutions and a normalised layer of 256, which suit 42x42 frames on a CPU."""
    return ConvEncoder(shape, [(16, 4, 2), (32, 4, 2)], 256, layer_norm=True)


def compact(shape: Shape) -> ConvEncoder:
    """Make `small` with a third convolution, which leaves less than half the weights on 42x42 frames."""
    return ConvEncoder(shape, [(16, 4, 2), (32, 4, 2), (64, 3, 2)], 256, layer_norm=True)


def a3c(shape: Shape) -> ConvEncoder:
    """Make the network of Mnih et al. (2016), which PPO's paper uses too. It suits 84x84 frames."""
    return ConvEncoder(shape, [(16, 8, 4), (32, 4, 2)], 256)


def nature(shape: Shape) -> ConvEncoder:
    """Make the network of Mnih et al. (2015), which suits 84x84 frames."""
    return ConvEncoder(shape, [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512)


def grid(shape: Shape) -> ConvEncoder:
    """Make two 3x3 convolutions of stride 1, and a normalised layer of 128. Small boards are padded."""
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


_IMAGE_ENCODERS: dict[str, Callable[[Shape], nn.Layer]] = {
    "small": small,
    "compact": compact,
    "a3c": a3c,
    "nature": nature,
    "resnet": ResNet,
    "grid": grid,
}
