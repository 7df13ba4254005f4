"""The encoder of any observation space."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Dict
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError, unknown
from parl_agents.models.image_encoders import IMAGE_ENCODERS, grid
from parl_agents.models.layers import MLP, flat, side_by_side
from parl_agents.settings.models import NetworkSettings


class Encoder(nn.Layer):
    """Observations [N, ...] to features [N, width].

    Each image has a convolutional encoder of its own, and with `encoder=grid` each grid. All other parts,
    flat or one-hot, share an MLP, or without `mlp` come out as they are.
    """

    def __init__(self, space: Any, settings: NetworkSettings, mlp: bool = True) -> None:
        super().__init__()
        parts = nests.leaves(spaces.as_nest(space))
        names = _convolutional(space, settings.encoder)
        self._is_image = list(map(bool, names))
        images, self.vectors = self._sorted(parts)
        # Stored weights have this name.
        self.pictures = nn.LayerList(
            [_Image(*pair) for pair in zip(images, filter(None, names), strict=True)]
        )
        width = sum(map(spaces.width, self.vectors))
        self.mlp = MLP(width, settings.hidden_sizes, settings.activation) if mlp and self.vectors else None
        self.may_be_zero = not any(map(spaces.choices, self.vectors))
        if self.mlp is not None and self.may_be_zero:
            self.mlp.spread_biases()
        self.width = sum(image.network.width for image in self.pictures)
        self.width += width if self.mlp is None else self.mlp.width

    def forward(self, obs: nests.Nest) -> Tensor:
        images, vectors = self._sorted(nests.leaves(obs))
        features = [encode(image) for encode, image in zip(self.pictures, images, strict=True)]
        vectors = [flat(*pair) for pair in zip(self.vectors, vectors, strict=True)]
        return side_by_side(features + (vectors if self.mlp is None else [self.mlp(side_by_side(vectors))]))

    def _sorted(self, parts: list[Any]) -> tuple[list[Any], list[Any]]:
        """The images, and the rest."""
        pairs = list(zip(parts, self._is_image, strict=True))
        return [part for part, is_one in pairs if is_one], [part for part, is_one in pairs if not is_one]


def _convolutional(space: Any, encoder: str) -> list[str | None]:
    """The name of each part's convolutional encoder, if it has one."""
    parts = nests.leaves(spaces.as_nest(space))
    if encoder != "grid":
        names = [encoder if encoder != "mlp" and spaces.image_shape(part) else None for part in parts]
        if encoder in IMAGE_ENCODERS and not any(names):
            raise InputError(f"encoder={encoder} is for images, and {space} has none. Set encoder=auto.")
        return names
    is_grid = spaces.is_grid if any(map(spaces.is_grid, parts)) else spaces.grid_shape
    if not any(map(is_grid, parts)):
        raise InputError(
            f"encoder=grid is for a 2-D or 3-D Box with 3 to 32 cells a side, and {space} has none. "
            "Set encoder=auto."
        )
    return ["grid" if is_grid(part) else "auto" if spaces.image_shape(part) else None for part in parts]


def has_images(layer: Any) -> bool:
    return isinstance(layer, Encoder) and len(layer.pictures) > 0


def divided(space: Any, critic_only: tuple[str, ...]) -> tuple[Any, Any]:
    """What the actor may see, and the rest."""
    if not critic_only:
        return space, None
    keys = list(space.spaces) if isinstance(space, Dict) else []
    for key in critic_only:
        if key not in keys:
            raise unknown("key of a Dict observation in critic_only:", key, keys)
    if not (public := [(key, space[key]) for key in keys if key not in critic_only]):
        raise InputError("critic_only names the whole observation, which leaves the actor nothing.")
    return Dict(public), Dict([(key, space[key]) for key in critic_only])


def public_part(obs: nests.Nest, critic_only: tuple[str, ...]) -> nests.Nest:
    return {key: obs[key] for key in obs if key not in critic_only} if critic_only else obs


class _Image(nn.Layer):
    def __init__(self, space: Any, name: str) -> None:
        super().__init__()
        shape = (spaces.grid_shape if name == "grid" else spaces.image_shape)(space)
        assert shape is not None
        if name == "auto":
            name = "nature" if min(shape[1:]) >= 64 else "small"
        self.network = grid(shape) if name == "grid" else IMAGE_ENCODERS[name](shape)
        self._channels_last = (spaces.planes_last if name == "grid" else spaces.channels_last)(space.shape)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            images = images.unsqueeze(1)
        return self.network(images.transpose([0, 3, 1, 2]) if self._channels_last else images)
