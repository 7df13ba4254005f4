"""Expressions of ONNX operators, with the arithmetic of arrays. All shapes are known.

An expression leaves out what would only copy: a broadcast is put off until its result is needed whole, and
several reshapes in a row become one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

INPUT, CONSTANT, PYTHON = "input", "constant", "python"
"""The kinds of node that are no ONNX operator."""
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_numbers = itertools.count()


class Node:
    """One array of a graph: an input, a constant, or the result of an operator or of a Python function."""

    def __init__(
        self, kind: str, operands: Sequence[Node], shape: Iterable[int], dtype: Any, /, **attributes: Any
    ) -> None:
        self.kind, self.operands, self.attributes = kind, operands, attributes
        self.shape, self.dtype = tuple(map(int, shape)), np.dtype(dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.number = next(_numbers)
        """It is higher than that of each operand."""
        if min(self.shape, default=0) < 0:
            raise NotImplementedError("the shape of a tensor depends on its values")

    @property
    def value(self) -> Any:
        """The array of a constant."""
        if self.kind == "Expand":
            return np.broadcast_to(self.operands[0].value, self.shape)
        if self.kind != CONSTANT:
            raise NotImplementedError("a shape or an axis is computed from tensors")
        return self.attributes["value"]

    def __add__(self, other: Node | float) -> Node:
        return elementwise("Add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return elementwise("Sub", self, other)

    def __rsub__(self, other: float) -> Node:
        return elementwise("Sub", other, self)

    def __mul__(self, other: Node | float) -> Node:
        return elementwise("Mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return elementwise("Div", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return elementwise("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def apply(self, kind: str, *others: Node | float, **attributes: Any) -> Node:
        """Apply an elementwise operator."""
        return elementwise(kind, self, *others, **attributes)

    def astype(self, dtype: Any) -> Node:
        """Convert to another dtype."""
        if self.dtype == dtype:
            return self
        if self.kind == CONSTANT:
            return constant(self.value, dtype)
        source = _unexpanded(self)
        cast = source.astype(dtype) if source is not self else Node("Cast", [self], self.shape, dtype)
        return cast.expand(self.shape)

    def reshape(self, shape: Sequence[int]) -> Node:
        """Give the same elements another shape."""
        if self.shape == tuple(shape):
            return self
        if self.kind == CONSTANT:
            return constant(self.value.reshape(shape), self.dtype)
        if self.kind == "Reshape":
            return self.operands[0].reshape(shape)
        if (source := _unexpanded(self)).size == 1 and source is not self:
            return source.reshape(()).expand(shape)
        return Node("Reshape", [self, integers(shape)], shape, self.dtype, allowzero=1)

    def expand(self, shape: Sequence[int]) -> Node:
        """Broadcast to a shape."""
        if self.size == math.prod(shape) and (self.kind != CONSTANT or self.ndim == len(shape)):
            return self.reshape(shape)
        return Node("Expand", [_unexpanded(self), integers(shape)], shape, self.dtype)

    def transpose(self, order: Sequence[int]) -> Node:
        """Put the axes in another order."""
        order = [axis % self.ndim for axis in order]
        return Node("Transpose", [self], [self.shape[axis] for axis in order], self.dtype, perm=order)

    def reduce(self, kind: str, axes: Iterable[int], shape: Sequence[int] | None = None) -> Node:
        """Reduce these axes, or all if there are none. They stay, with length 1, unless `shape` is given."""
        axes = sorted({axis % self.ndim for axis in axes} if self.ndim else ()) or list(range(self.ndim))
        kept = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        shape = kept if shape is None else shape
        if math.prod(kept) == self.size:
            return self.reshape(shape)
        keeps = len(shape) == self.ndim
        own = kept if keeps else [size for axis, size in enumerate(self.shape) if axis not in axes]
        return Node(kind, [self, integers(axes)], own, self.dtype, keepdims=int(keeps)).reshape(shape)

    def sum_to(self, shape: Sequence[int]) -> Node:
        """Sum over the axes along which an array of this shape would be broadcast."""
        padded = [1] * (self.ndim - len(shape)) + list(shape)
        axes = [axis for axis, size in enumerate(padded) if size != self.shape[axis]]
        if axes == [0] and self.ndim == 2:  # As for a bias. A product with ones takes a fifth of the time.
            return matmul(full([1, self.shape[0]], 1, self.dtype), self).reshape(shape)
        return self.reduce("ReduceSum", axes, shape) if axes else self.reshape(shape)

    def cut(self, axis: int, part: slice) -> Node:
        """Take a slice along one axis."""
        taken, shape = range(self.shape[axis])[part], list(self.shape)
        if taken == range(shape[axis]):
            return self
        shape[axis], stop = len(taken), taken.stop if taken.stop >= 0 else -shape[axis] - 1
        bounds = [integers([one]) for one in (taken.start, stop, axis, taken.step)]
        return Node("Slice", [self, *bounds], shape, self.dtype)

    def split(self, axis: int, sizes: Iterable[int]) -> list[Node]:
        """Cut into pieces of these sizes along one axis."""
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [self.cut(axis, slice(*pair)) for pair in bounds]

    def take(self, index: Node, axis: int) -> Node:
        """Do what `numpy.take` does."""
        axis %= self.ndim
        shape = [*self.shape[:axis], *index.shape, *self.shape[axis + 1 :]]
        return Node("Gather", [self, index], shape, self.dtype, axis=axis)


def constant(value: Any, dtype: Any) -> Node:
    """Make a node of an array or a number."""
    array = np.asarray(value).astype(dtype)
    return Node(CONSTANT, [], array.shape, dtype, value=array)


def integers(values: Any) -> Node:
    """Make a constant of int64, as operators take for shapes and axes."""
    return constant(values, np.int64)


def full(shape: Sequence[int], value: Any, dtype: Any) -> Node:
    """Make an array of equal elements."""
    return constant(value, dtype).expand(shape)


def elementwise(kind: str, *given: Node | float, **attributes: Any) -> Node:
    """Apply an operator that broadcasts. Numbers take the dtype of the last node."""
    dtype = [one for one in given if isinstance(one, Node)][-1].dtype
    whole = [one if isinstance(one, Node) else constant(one, dtype) for one in given]
    shape, operands = np.broadcast_shapes(*(one.shape for one in whole)), list(map(_unexpanded, whole))
    neutral = {"Add": (0, 0), "Mul": (1, 1), "Sub": (None, 0), "Div": (None, 1)}.get(kind, ())
    for one, other, element in zip(operands, operands[::-1], neutral, strict=False):
        if one.kind == CONSTANT and one.size == 1 and one.value == element:
            return other.expand(shape)
    own = np.broadcast_shapes(*(one.shape for one in operands))
    return Node(kind, operands, own, bool if kind in _COMPARISONS else dtype, **attributes).expand(shape)


def where(condition: Node, x: Node | float, y: Node | float) -> Node:
    """Do what `numpy.where` does."""
    if isinstance(x, Node) and isinstance(y, Node) and x.dtype == bool:  # The operator has no such kernel.
        return where(condition, x.astype(np.uint8), y.astype(np.uint8)).astype(bool)
    return elementwise("Where", condition, x, y)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """Join arrays along an axis that they have."""
    shape = list(parts[0].shape)
    shape[axis] = sum(one.shape[axis] for one in parts)
    return parts[0] if len(parts) == 1 else Node("Concat", parts, shape, parts[0].dtype, axis=axis)


def matmul(x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False) -> Node:
    """Multiply matrices, or batches of them. A vector counts as one row of `x`, or one column of `y`."""
    if x.ndim == 1:
        return matmul(x.reshape([1, x.size]), y, False, transpose_y)
    if y.ndim == 1:
        return matmul(x, y.reshape([y.size, 1]), transpose_x, False)
    sizes = x.shape[-1 if transpose_x else -2], y.shape[-2 if transpose_y else -1]
    if x.ndim == y.ndim == 2 and x.dtype == np.float32:
        return Node("Gemm", [x, y], sizes, x.dtype, transA=int(transpose_x), transB=int(transpose_y))
    x, y = (
        one.transpose([*range(one.ndim - 2), -1, -2]) if is_transposed else one
        for one, is_transposed in ((x, transpose_x), (y, transpose_y))
    )
    return Node("MatMul", [x, y], [*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), *sizes], x.dtype)


def scatter_add(shape: Sequence[int], index: Node, values: Node, axis: int) -> Node:
    """Add `values` to zeros of this shape, at the places along `axis` that `index` has for each."""
    operands = [full(shape, 0, values.dtype), index.expand(values.shape), values]
    return Node("ScatterElements", operands, shape, values.dtype, axis=axis, reduction="add")


def in_python(
    function: Callable[..., Any], operands: Sequence[Node], shape: Sequence[int], dtype: Any, draws: bool
) -> Node:
    """Make a node that a function of arrays computes. Those that `draw` random numbers keep their order."""
    copies = [Node("Identity", [one], one.shape, one.dtype) for one in operands]
    return Node(PYTHON, copies, shape, dtype, function=function, draws=draws)


def ancestry(nodes: Iterable[Node], stops: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Return the nodes and all that they are computed from, operands first, but not past one that `stops`."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if stops(node) else node.operands
    return sorted(found, key=lambda node: node.number)


def _unexpanded(node: Node) -> Node:
    return node.operands[0] if node.kind == "Expand" else node
