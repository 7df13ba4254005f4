"""The base class of the built-in models, and the questions that other packages ask about any model."""

from __future__ import annotations

from numbers import Integral
from typing import Any, ClassVar

from paddle import nn

from parl_agents.backend.layers import allow_bfloat16
from parl_agents.core.bases import Model
from parl_agents.errors import InputError
from parl_agents.models.encoders import make_encoder
from parl_agents.models.sets import AttentionEncoder, Pointer
from parl_agents.settings.models import NetworkSettings


class BuiltIn(Model):
    """A model that is made from the two spaces, and from the settings of `settings_class` as keywords."""

    settings_class: ClassVar[type[NetworkSettings]]
    encoder_class: ClassVar[Any] = None
    """In a subclass, this makes a layer with a `width` from an observation space. It replaces `encoder`."""

    def _encoder(self, space: Any, settings: NetworkSettings, mlp: bool = True) -> Any:
        """Make an encoder of observations: the subclass's own, or the one that the settings name."""
        if (own := type(self).encoder_class) is None:
            return make_encoder(space, settings, mlp)
        encoder = own(space)
        if not (isinstance(encoder, nn.Layer) and isinstance(getattr(encoder, "width", None), Integral)):
            raise InputError(
                f"encoder_class gave a {type(encoder).__name__}; expected a Paddle layer whose attribute "
                "width is the number of its features."
            )
        return encoder

    def _finish(self, settings: Any, has_user_layers: bool = False) -> None:
        """Complete the model. A constructor calls this once it has added all layers."""
        self.raw_inputs = list(filter(None, entity_sets(self).values()))
        if getattr(settings, "pointer", None) is not None and type(self).encoder_class is not None:
            raise InputError(
                "pointer needs the built-in attention encoder, so it cannot take an encoder_class."
            )
        self.compilable_layers = set() if has_user_layers else _layer_classes(self)
        if settings.precision == "mixed":
            allow_bfloat16(self)


def entity_sets(model: nn.Layer) -> dict[str, str | None]:
    """Map the path of each set of entities that the model attends to, to the path of its mask or to None."""
    attending = [layer for layer in model.sublayers() if isinstance(layer, AttentionEncoder)]
    return {path: mask for layer in attending for path, mask in layer.sets.items()}


def pointed_set(model: nn.Layer) -> str | None:
    """Return the path of the set from which the model's action picks an entity, if it does."""
    return next((layer.pointed for layer in model.sublayers() if isinstance(layer, Pointer)), None)


def declares_compilable(instance: object) -> bool:
    """Tell whether the class itself says `compilable`. A subclass may do in Python what a graph misses."""
    return bool(vars(type(instance)).get("compilable"))


def is_compilable(model: nn.Layer) -> bool:
    """Tell whether a model may run as a graph. A built-in one may not with a user's layers in it."""
    has_user_layers = isinstance(model, BuiltIn) and not _layer_classes(model) <= model.compilable_layers
    return declares_compilable(model) and not has_user_layers


def _layer_classes(model: nn.Layer) -> set[type]:
    return {type(layer) for layer in model.sublayers()}
