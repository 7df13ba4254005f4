"""Convolution and its gradients on contiguous float32 NHWC arrays, as patches times a matrix.

A batch is cut into chunks, which threads share, and a chunk into blocks whose patches stay in the
CPU's cache: written out for a whole batch, they would cost more in memory traffic than the product
costs in arithmetic. The cuts do not depend on the number of threads, so neither do the results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from parl_agents.models import threads

Pair = tuple[int, int]
_Result = TypeVar("_Result")

_CHUNK_IMAGES = 32
_BLOCK_BYTES = 900_000
_SMALL_PRODUCT = 1_000_000
"""Up to this many multiplications, OpenBLAS on AVX-512 does not repack its operands, and is faster."""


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

    _in_chunks(work, len(y), y.size * kernel.size / filters)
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
    by_cell = _by_cell(kernel, stride) if needs_dx else kernel

    def work(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        dz = np.ascontiguousarray(dy[chunk] if relu_of is None else dy[chunk] * (relu_of[chunk] > 0))
        if dx is not None:
            dx[chunk] = _input_gradient(dz, by_cell, stride, x.shape)
        d_kernel = np.zeros((kernel.size // filters, filters), np.float32)
        for block, patches in _patches(x[chunk], kernel.shape, stride):
            columns = _small_part(len(d_kernel), len(patches) * filters, 16)
            slices = patches.reshape(len(patches), -1, columns).transpose(1, 2, 0)
            d_kernel += (slices @ dz[block].reshape(-1, filters)).reshape(-1, filters)
        return d_kernel, dz.sum(0).reshape(-1, filters).sum(0)

    d_kernels, d_biases = zip(*_in_chunks(work, len(dy), dy.size * kernel.size / filters), strict=True)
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
        # One product for each few rows of an image, in a single call.
        rows = _small_part(out.shape[1], out.shape[2] * kernel.size, 1) * out.shape[2]
        products = out[block].reshape(-1, rows, filters)
        np.matmul(patches.reshape(-1, rows, patches.shape[1]), kernel.reshape(-1, filters), out=products)


@functools.lru_cache(256)
def _small_part(count: int, cost: int, least: int) -> int:
    """The largest divisor of `count`, from `least` up, whose items of `cost` make a small product."""
    return max(
        (n for n in range(least, count + 1) if count % n == 0 and n * cost <= _SMALL_PRODUCT), default=count
    )


def _by_cell(kernel: np.ndarray, stride: Pair) -> np.ndarray:
    """The kernel as [kh, kw, O, cell], for an input that is cut into cells of one stride by one stride.

    Over such cells it is smaller and has stride 1, so input gradients add up in long, unbroken rows.
    """
    rows, columns, channels, filters = kernel.shape
    kh, kw = -(-rows // stride[0]), -(-columns // stride[1])
    cells = pad(kernel.reshape(1, rows, columns, -1), (0, 0), (kh * stride[0], kw * stride[1]))
    cells = cells.reshape(kh, stride[0], kw, stride[1], channels, filters)
    return np.ascontiguousarray(cells.transpose(0, 2, 5, 1, 3, 4).reshape(kh, kw, filters, -1))


def _input_gradient(dy: np.ndarray, by_cell: np.ndarray, stride: Pair, shape: tuple[int, ...]) -> np.ndarray:
    batch, rows, columns, filters = dy.shape
    height, width = -(-shape[1] // stride[0]), -(-shape[2] // stride[1])
    cells = np.zeros((batch, height, width, by_cell.shape[3]), np.float32)
    images = max(1, _BLOCK_BYTES // (3 * cells[0].nbytes))
    for start in range(0, batch, images):
        block = slice(start, start + images)
        for i, j in np.ndindex(*by_cell.shape[:2]):
            product = dy[block].reshape(-1, rows * columns, filters) @ by_cell[i, j]
            cells[block, i : i + rows, j : j + columns] += product.reshape(len(product), rows, columns, -1)
    pixels = cells.reshape(batch, height, width, stride[0], -1).swapaxes(2, 3)
    return pixels.reshape(batch, height * stride[0], width * stride[1], -1)[:, : shape[1], : shape[2]]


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

    def work(chunk: slice) -> None:
        source, target = x[chunk], copy[chunk]
        for start in range(0, len(source), 4):  # A few images at a time stay in the cache.
            for channel in range(x.shape[3]):
                target[start : start + 4, ..., channel] = source[start : start + 4, ..., channel]

    _in_chunks(work, len(x), cost=20 * x.size)
    return copy


def _in_chunks(work: Callable[[slice], _Result], images: int, cost: float) -> list[_Result]:
    chunks = [slice(start, start + _CHUNK_IMAGES) for start in range(0, images, _CHUNK_IMAGES)]
    return threads.share(work, chunks, cost)
