"""The encoder of any observation space."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError
from parl_agents.models.layers import MLP, flat, side_by_side
from parl_agents.models.picture_encoders import PICTURE_ENCODERS
from parl_agents.settings.groups import ModelSettings


class Encoder(nn.Layer):
    """Observations [N, ...] to features [N, width].

    Each picture has a convolutional encoder of its own. All other parts, flat or one-hot, share an MLP.
    """

    def __init__(self, space: Any, settings: ModelSettings) -> None:
        super().__init__()
        parts = nests.leaves(spaces.as_nest(space))
        self._is_picture = [settings.encoder != "mlp" and bool(spaces.picture_shape(part)) for part in parts]
        if settings.encoder in PICTURE_ENCODERS and not any(self._is_picture):
            raise InputError(
                f"encoder={settings.encoder} is for pictures, and {space} has none. Set encoder=auto."
            )
        self._vectors = [
            part for part, is_picture in zip(parts, self._is_picture, strict=True) if not is_picture
        ]
        self.pictures = nn.LayerList(
            [
                _Picture(part, settings.encoder)
                for part, is_picture in zip(parts, self._is_picture, strict=True)
                if is_picture
            ]
        )
        self.width = sum(picture.network.width for picture in self.pictures)
        if self._vectors:
            self.mlp = MLP(sum(map(spaces.width, self._vectors)), settings.hidden_sizes, settings.activation)
            self.width += self.mlp.width

    def forward(self, obs: nests.Nest) -> Tensor:
        pictures: list[Tensor] = []
        vectors: list[Tensor] = []
        for part, is_picture in zip(nests.leaves(obs), self._is_picture, strict=True):
            (pictures if is_picture else vectors).append(part)
        features = [encode(picture) for encode, picture in zip(self.pictures, pictures, strict=True)]
        if vectors:
            features.append(
                self.mlp(side_by_side([flat(*pair) for pair in zip(self._vectors, vectors, strict=True)]))
            )
        return side_by_side(features)


class _Picture(nn.Layer):
    def __init__(self, space: Any, name: str) -> None:
        super().__init__()
        shape = spaces.picture_shape(space)
        assert shape is not None
        if name == "auto":
            name = "nature" if min(shape[1:]) >= 64 else "small"
        self.network = PICTURE_ENCODERS[name](shape)
        self._channels_last = spaces.channels_last(space.shape)

    def forward(self, pictures: Tensor) -> Tensor:
        if pictures.ndim == 3:
            pictures = pictures.unsqueeze(1)
        return self.network(pictures.transpose([0, 3, 1, 2]) if self._channels_last else pictures)
