"""Convolution and its gradients on contiguous float32 NHWC arrays, as patches times a matrix.

A batch is cut into chunks, which threads share, and a chunk into blocks whose patches stay in the
CPU's cache: written out for a whole batch, they would cost more in memory traffic than the product
costs in arithmetic. The cuts do not depend on the number of threads, so neither do the results.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from parl_agents._runtime import cores

Pair = tuple[int, int]
_Result = TypeVar("_Result")

_CHUNK_IMAGES = 32
_BLOCK_BYTES = 220_000
_THREADED_FLOPS = 100e6


def forward(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray, stride: Pair, relu: bool) -> np.ndarray:
    """Correlate `x` [B, H, W, C] with `kernel` [kh, kw, C, O] without padding, and add `bias`."""
    rows, columns, _, filters = kernel.shape
    kernel = np.ascontiguousarray(kernel)
    height, width = (x.shape[1] - rows) // stride[0] + 1, (x.shape[2] - columns) // stride[1] + 1
    y = np.empty((len(x), height, width, filters), np.float32)
    # NumPy broadcasts one long row several times faster than many short ones.
    bias_row = np.tile(bias, height * width)
    zero_row = np.zeros_like(bias_row)

    def work(chunk: slice) -> None:
        _correlate(x[chunk], kernel, stride, out=y[chunk])
        images = y[chunk].reshape(-1, len(bias_row))
        images += bias_row
        if relu:
            np.maximum(images, zero_row, out=images)

    _in_chunks(work, y, kernel)
    return y


def backward(
    x: np.ndarray,
    kernel: np.ndarray,
    stride: Pair,
    dy: np.ndarray,
    relu_of: np.ndarray | None,
    needs_dx: bool,
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The gradients of `forward` for `x`, `kernel` and `bias`. `relu_of` is its output, if rectified."""
    filters = kernel.shape[3]
    dx = np.empty(x.shape, np.float32) if needs_dx else None
    turned = _turned(kernel, stride) if needs_dx else kernel

    def work(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        dz = np.ascontiguousarray(dy[chunk] if relu_of is None else dy[chunk] * (relu_of[chunk] > 0))
        if dx is not None:
            dx[chunk] = _input_gradient(dz, turned, stride, x.shape)
        d_kernel = np.zeros((kernel.size // filters, filters), np.float32)
        for block, patches in _patches(x[chunk], kernel.shape, stride):
            d_kernel += patches.T @ dz[block].reshape(-1, filters)
        return d_kernel, dz.sum(0).reshape(-1, filters).sum(0)

    d_kernels, d_biases = zip(*_in_chunks(work, dy, kernel), strict=True)
    return dx, np.sum(d_kernels, 0).reshape(kernel.shape), np.sum(d_biases, 0)


def pad(x: np.ndarray, offset: Pair, size: Pair) -> np.ndarray:
    """Place the pictures `x` at `offset` among zeros of height and width `size`."""
    if x.shape[1:3] == size:
        return x
    padded = np.zeros((len(x), *size, x.shape[3]), x.dtype)
    padded[:, offset[0] : offset[0] + x.shape[1], offset[1] : offset[1] + x.shape[2]] = x
    return padded


def _correlate(x: np.ndarray, kernel: np.ndarray, stride: Pair, out: np.ndarray) -> None:
    filters = kernel.shape[3]
    for block, patches in _patches(x, kernel.shape, stride):
        np.matmul(patches, kernel.reshape(-1, filters), out=out[block].reshape(-1, filters))


def _turned(kernel: np.ndarray, stride: Pair) -> np.ndarray:
    """The kernel that carries output gradients back to cells of one stride by one stride.

    Cut into such cells, the input meets a smaller kernel of stride 1. The gradient of the cells is
    then one more correlation: of the padded output gradient, with that kernel turned half round.
    """
    rows, columns, channels, filters = kernel.shape
    kh, kw = -(-rows // stride[0]), -(-columns // stride[1])
    cells = pad(kernel.reshape(1, rows, columns, -1), (0, 0), (kh * stride[0], kw * stride[1]))
    cells = cells.reshape(kh, stride[0], kw, stride[1], channels, filters)
    return np.ascontiguousarray(cells[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(kh, kw, filters, -1))


def _input_gradient(dy: np.ndarray, turned: np.ndarray, stride: Pair, shape: tuple[int, ...]) -> np.ndarray:
    kh, kw = turned.shape[:2]
    height, width = -(-shape[1] // stride[0]), -(-shape[2] // stride[1])
    cells = np.empty((len(dy), height, width, turned.shape[3]), np.float32)
    _correlate(pad(dy, (kh - 1, kw - 1), (height + kh - 1, width + kw - 1)), turned, (1, 1), out=cells)
    pixels = cells.reshape(len(dy), height, width, stride[0], -1).swapaxes(2, 3)
    return pixels.reshape(len(dy), height * stride[0], width * stride[1], -1)[:, : shape[1], : shape[2]]


def _patches(
    x: np.ndarray, kernel_shape: tuple[int, ...], stride: Pair
) -> Iterator[tuple[slice, np.ndarray]]:
    """Each block of `x`, with its patches as the rows of a matrix."""
    (batch, height, width, channels), (kh, kw) = x.shape, kernel_shape[:2]
    pixel = channels * x.itemsize
    # With a whole row of a window as one opaque item, NumPy copies it in one move.
    windows: np.ndarray = np.ndarray(
        (batch, (height - kh) // stride[0] + 1, (width - kw) // stride[1] + 1, kh),
        dtype=np.dtype((np.void, kw * pixel)),
        buffer=x,
        strides=(height * width * pixel, stride[0] * width * pixel, stride[1] * pixel, width * pixel),
    )
    images = max(1, _BLOCK_BYTES // windows[0].nbytes)
    for start in range(0, batch, images):
        block = slice(start, start + images)
        yield block, windows[block].copy().view(np.float32).reshape(-1, kh * kw * channels)


def contiguous(x: np.ndarray) -> np.ndarray:
    """`x` in NHWC memory. From NCHW memory, copying plane by plane is the faster way."""
    if x.flags.c_contiguous or x.strides[3] == x.itemsize:
        return np.ascontiguousarray(x)
    copy = np.empty(x.shape, x.dtype)
    for start in range(0, len(x), 4):  # A few images at a time stay in the cache.
        for channel in range(x.shape[3]):
            copy[start : start + 4, ..., channel] = x[start : start + 4, ..., channel]
    return copy


def _in_chunks(work: Callable[[slice], _Result], y: np.ndarray, kernel: np.ndarray) -> list[_Result]:
    chunks = [slice(start, start + _CHUNK_IMAGES) for start in range(0, len(y), _CHUNK_IMAGES)]
    worth_threads = 2 * y.size * kernel[..., 0].size >= _THREADED_FLOPS and min(len(chunks), cores()) > 1
    return list(_threads(os.getpid()).map(work, chunks) if worth_threads else map(work, chunks))


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(cores(), thread_name_prefix=f"convolution-{process}")
