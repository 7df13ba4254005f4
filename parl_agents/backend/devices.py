"""Chooses the device that a learner computes on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import paddle
from paddle import nn

from parl_agents._runtime import streams_preserved
from parl_agents.backend import graphs
from parl_agents.errors import InputError


def choose_device(device: str, make_models: Callable[[], Iterable[nn.Layer]]) -> None:
    """Make `device` Paddle's current one. Unless it names a GPU's number, the current GPU stays.

    `auto` takes a GPU only for a large model. A small one spends its time on starting operations, which the
    CPU does faster. `make_models` is called only to find that out.
    """
    gpus = gpu_count()
    if device == "auto":
        device = "gpu" if gpus and not _are_small(make_models) else "cpu"
    if device == "gpu" and paddle.get_device().startswith("gpu"):
        return
    if device != "cpu" and int(device.partition(":")[2] or 0) >= gpus:
        raise InputError(
            f"device={device} needs that GPU and the paddlepaddle-gpu build, and Paddle sees {gpus} GPUs. "
            "Set device=cpu."
        )
    paddle.set_device(device)


def gpu_count() -> int:
    """How many GPUs Paddle can use."""
    return paddle.device.cuda.device_count() if paddle.device.is_compiled_with_cuda() else 0


@contextlib.contextmanager
def device_kept() -> Iterator[None]:
    """Afterwards, Paddle's current device is what it was."""
    earlier = paddle.get_device()
    try:
        yield
    finally:
        paddle.set_device(earlier)


def _are_small(make_models: Callable[[], Iterable[nn.Layer]]) -> bool:
    with device_kept(), streams_preserved():
        paddle.set_device("cpu")
        return all(map(graphs.is_small, make_models()))
