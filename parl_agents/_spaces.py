"""What the library needs to know about Gymnasium's spaces."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from parl_agents import _nests as nests
from parl_agents.errors import InputError

MASK_KEY = "action_mask"
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SMALLEST_IMAGE, _MOST_CHANNELS = 12, 32
_GRID_SIDES = range(3, 33)


def as_nest(space: Any) -> nests.Nest:
    """Return `space` as plain dicts and tuples of simple spaces."""
    if isinstance(space, spaces.Dict):
        return {key: as_nest(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(as_nest(part) for part in space.spaces)
    return space


def check_supported(space: Any, name: str) -> None:
    """Raise if a space is empty or has no fixed size. `name` begins the path in the message."""
    parts = nests.named_leaves(as_nest(space), name)
    if not parts:
        raise InputError(
            f"The {name} space is missing or empty. Declare it, for example as a Box or a Discrete."
        )
    for path, part in parts.items():
        if not isinstance(part, _LEAVES):
            raise InputError(
                f"The {path} space is a {type(part).__name__}, which has no fixed size. Wrap the "
                "environment so that it uses Box, Discrete, MultiDiscrete or MultiBinary, in any Dict or "
                "Tuple: pad it to a fixed length, or leave that field out."
            )


def has_fixed_size(space: Any) -> bool:
    """Tell whether `space` holds only Box, Discrete, MultiDiscrete and MultiBinary spaces."""
    return all(isinstance(part, _LEAVES) for part in nests.leaves(as_nest(space)))


def has_goals(space: Any) -> bool:
    """Tell whether observations follow Gymnasium's convention for goals."""
    return isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= space.spaces.keys()


def size(space: Any) -> int:
    """Return how many numbers one element of a simple space has."""
    return math.prod(space.shape)


def choices(space: Any) -> list[int]:
    """Return the number of values of each discrete entry of a simple space. A Box has none."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    return space.nvec.ravel().tolist() if isinstance(space, spaces.MultiDiscrete) else []


def options(space: Any) -> int:
    """Return the width of an action mask for any space: the values of all its discrete actions."""
    return sum(sum(choices(part)) for part in nests.leaves(as_nest(space)))


def mask_flags(mask: Any) -> np.ndarray:
    """Turn an array of mask entries into new booleans, and refuse terms that are meant for the logits."""
    array = np.asarray(mask)
    if array.dtype.kind in "if" and not array.min(initial=0) >= 0:
        raise InputError(
            f"An action mask has the entry {array.min():g}. It needs 1 for an allowed action and 0 for a "
            "forbidden one. If yours is a term to add to the logits, give `mask == 0` instead."
        )
    return array.astype(bool)


def is_outside(space: Any, batch: np.ndarray) -> bool:
    """Tell whether a batch has a value outside a Discrete or MultiDiscrete space."""
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    offsets = batch.astype(np.int64) - space.start
    return bool(((offsets < 0) | (offsets >= count)).any())


def width(space: Any) -> int:
    """Return the length of a simple space's elements as flat vectors, with discrete values one-hot."""
    return sum(choices(space)) or size(space)


def bounded(space: spaces.Box) -> np.ndarray:
    """Tell for each flat dimension whether it has both bounds. A huge float counts as no bound."""
    return (np.abs(np.array([space.low.ravel(), space.high.ravel()], float)) < 1e18).all(0)


def blank(space: Any, batch: int, as_inputs: bool = False) -> nests.Nest:
    """Return a batch of the element of `space` that is nearest to zero, or has the first discrete value.

    With `as_inputs`, it has the dtypes in which a model gets it.
    """

    def fill(part: Any) -> np.ndarray:
        value = np.clip(0, part.low, part.high) if isinstance(part, spaces.Box) else getattr(part, "start", 0)
        return np.full((batch, *part.shape), value, input_dtype(part) if as_inputs else part.dtype)

    return nests.map_leaves(fill, as_nest(space))


def input_dtype(space: Any) -> type:
    """Return the dtype in which a model gets a simple space's elements."""
    return np.int64 if choices(space) else np.float32


def layout(space: Any) -> dict[str, Any]:
    """Return the shape and the discrete sizes of each field by its path: all that a network depends on."""
    return {
        path: (part.shape, choices(part)) for path, part in nests.named_leaves(as_nest(space), "").items()
    }


def image_shape(space: Any) -> tuple[int, int, int] | None:
    """Return (channels, height, width) if `space` holds images, in either channel order."""
    if not isinstance(space, spaces.Box):
        return None
    if len(space.shape) == 2 and space.dtype == np.uint8:
        channels, rows, columns = 1, *space.shape
    elif len(space.shape) != 3:
        return None
    elif channels_last(space.shape):
        rows, columns, channels = space.shape
    else:
        channels, rows, columns = space.shape
    fits = min(rows, columns) >= _SMALLEST_IMAGE and channels <= _MOST_CHANNELS
    return (channels, rows, columns) if fits else None


def channels_last(shape: tuple[int, ...]) -> bool:
    """Tell whether an image of this shape is HWC. Its channels are at its shorter end."""
    return len(shape) == 3 and shape[2] < shape[0]


def grid_shape(space: Any) -> tuple[int, int, int] | None:
    """Return (channels, rows, columns) if `space` can be read as a small grid, in either channel order."""
    if not isinstance(space, (spaces.Box, spaces.MultiBinary)) or len(space.shape) not in (2, 3):
        return None
    shape = (1, *space.shape)[-3:]
    channels, rows, columns = (shape[2], *shape[:2]) if planes_last(space.shape) else shape
    return (channels, rows, columns) if rows in _GRID_SIDES and columns in _GRID_SIDES else None


def planes_last(shape: tuple[int, ...]) -> bool:
    """Tell whether a grid is HWC. A square decides first, as chess has more channels than rows."""
    return len(shape) == 3 and (shape[0] == shape[1] or (shape[1] != shape[2] and channels_last(shape)))


def is_grid(space: Any) -> bool:
    """Tell whether `space` surely holds a grid. Floats may be a stack of vectors, and bytes an image."""
    if not grid_shape(space):
        return False
    if space.dtype.kind == "f":
        return len(space.shape) == 3 and not image_shape(space)
    return not (image_shape(space) and space.dtype == np.uint8)


def to_json(space: Any) -> dict[str, Any]:
    """Return a description of `space` from which `from_json` builds it again."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[_pack_key(k), to_json(part)] for k, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space.spaces]}
    kind = next(leaf.__name__ for leaf in _LEAVES if isinstance(space, leaf))
    fields = {
        "Box": ("low", "high"),
        "Discrete": ("n", "start"),
        "MultiDiscrete": ("nvec", "start"),
        "MultiBinary": (),
    }[kind]
    described = {"type": kind, "shape": [int(n) for n in space.shape], "dtype": str(space.dtype)}
    return described | {field: _pack(getattr(space, field)) for field in fields}


def from_json(described: dict[str, Any]) -> spaces.Space[Any]:
    """Build the space that `to_json` described."""
    kind = described["type"]
    if kind == "Dict":
        return spaces.Dict([(_unpack_key(key), from_json(part)) for key, part in described["parts"]])
    if kind == "Tuple":
        return spaces.Tuple([from_json(part) for part in described["parts"]])
    shape, dtype = tuple(described["shape"]), np.dtype(described["dtype"]).type

    def field(name: str) -> Any:
        return np.resize(np.array(described[name], dtype), shape)

    if kind == "Box":
        return spaces.Box(field("low"), field("high"), shape, dtype)
    if kind == "Discrete":
        return spaces.Discrete(int(field("n")), start=int(field("start")), dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(field("nvec"), dtype, start=field("start"))
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)


def _pack_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return list(map(_pack_key, key))
    if isinstance(key, np.generic):
        key = key.item()
    if not (key is None or isinstance(key, (str, int, float))):
        raise InputError(
            f"A Dict space has the key {key!r}, which a checkpoint cannot hold. "
            "Use strings, numbers or tuples of them."
        )
    return key


def _unpack_key(key: Any) -> Any:
    return tuple(map(_unpack_key, key)) if isinstance(key, list) else key


def _pack(array: Any) -> list[Any]:
    """Return a flat list, with one item if all are equal. JSON has no infinity, so that is a string."""
    flat = np.ravel(array)
    items = (flat[:1] if (flat == flat[0]).all() else flat).tolist()
    return [item if math.isfinite(item) else str(item) for item in items]
