"""Says how ONNX operators compute each of Paddle's operations, those of gradients included.

`RULES` has the operations that are translated here, and `DECOMPOSED` those that Paddle itself rewrites into
simpler ones. A function with any other operation runs eagerly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from parl_agents.backend import nodes
from parl_agents.backend.nodes import Node, constant, full, integers, matmul, scatter_add, where
from parl_agents.backend.tensors import to_tensor

_CPU = paddle.CPUPlace()
DECOMPOSED = """
    abs_grad add_grad bmm cos_grad divide_grad elementwise_pow_grad elu elu_grad erf_grad exp_grad gelu
    gelu_grad hardsigmoid hardsigmoid_grad hardswish hardswish_grad huber_loss layer_norm layer_norm_grad
    log_grad matmul_grad mean_all mean_grad multiply_grad p_norm p_norm_grad pow_grad relu6 relu6_grad
    rsqrt_grad sigmoid_grad silu silu_grad sin_grad softmax_grad softsign sqrt_grad subtract_grad sum_grad
    tanh_grad transpose_grad
""".split()  # noqa: SIM905
"""The tests hold each against eager Paddle, from which some others differ, such as `group_norm_grad`."""


class Operation:
    """What a rule reads of an operation beside its operands. Its attributes are its items."""

    def __init__(self, operation: Any) -> None:
        self._operation, self.kind = operation, operation.name().removeprefix("pd_op.")

    def __getitem__(self, name: str) -> Any:
        return self._operation.attrs()[name]

    @property
    def shape(self) -> list[int]:
        """The shape of the first result."""
        return self._operation.result(0).shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the first result."""
        return np.dtype(self._operation.result(0).dtype.name.lower())


def _numbers(given: Node | Sequence[Node]) -> list[Any]:
    """Return the elements of a constant, or of a list of constants, as Paddle gives shapes and axes."""
    return [x for one in ([given] if isinstance(given, Node) else given) for x in one.value.ravel().tolist()]


def _number(given: Node) -> Any:
    return _numbers(given)[0]


def _scalar(given: Node, like: Node) -> Node:
    return given.reshape(()).astype(like.dtype)


def _operator(kind: str, **names: str) -> Callable[..., Node]:
    """Make the rule of an elementwise operator. `names` has Paddle's name for each of its attributes."""
    return lambda op, *xs: nodes.elementwise(kind, *xs, **{key: op[name] for key, name in names.items()})


def _by_paddle(function: Callable[..., Any], draws: bool = False) -> Callable[..., Node]:
    """Make the rule of a function that ONNX lacks, and that eager Paddle computes between two sessions."""

    def call(*arrays: np.ndarray) -> np.ndarray:
        return function(*map(to_tensor, arrays)).numpy()

    return lambda op, x: nodes.in_python(call, [x], x.shape, x.dtype, draws)


def _draw(op: Operation, kernel: Callable[..., Any], *arguments: Any) -> Node:
    """Draw from Paddle's own stream, so that a graph and an eager call get the same numbers."""
    return nodes.in_python(lambda: kernel(*arguments, _CPU).numpy(), [], op.shape, op.dtype, draws=True)


def _scale(op: Operation, x: Node, factor: Node) -> Node:
    factor, bias = _scalar(factor, x), op["bias"]
    return x * factor + bias if op["bias_after_scale"] else (x + bias) * factor


def _reduction(kind: str) -> Callable[..., Node]:
    def rule(op: Operation, x: Node, axes: Any = None) -> Node:
        return x.astype(op.dtype).reduce(kind, op["axis"] if axes is None else _numbers(axes), op.shape)

    return rule


def _of_flags(kind: str) -> Callable[..., Node]:
    return lambda op, x: x.astype(bool).astype(np.int32).reduce(kind, op["axis"]).astype(bool)


def _unreduced(reduced: Node, x: Node, axes: Sequence[int]) -> Node:
    """Give the result of a reduction of `x` its axes back, with length 1."""
    return reduced.reshape(x.reduce("ReduceSum", axes).shape)


def _extreme_grad(x: Node, y: Node, dy: Node, axes: Sequence[int]) -> Node:
    """Share the gradient of a maximum or a minimum equally among the elements that reach it."""
    reaches = x.apply("Equal", _unreduced(y, x, axes)).astype(x.dtype)
    return reaches * (_unreduced(dy, x, axes) / reaches.reduce("ReduceSum", axes))


def _choice_grad(wins: str) -> Callable[..., tuple[Node, Node]]:
    """Make the rule for the gradient of a minimum or a maximum of two, which a tie shares equally."""

    def rule(op: Operation, x: Node, y: Node, dy: Node) -> tuple[Node, Node]:
        dx = dy * where(x.apply("Equal", y), 0.5, x.apply(wins, y).astype(dy.dtype))
        return dx.sum_to(x.shape), (dy - dx).sum_to(y.shape)

    return rule


def _arg(kind: str) -> Callable[..., Node]:
    def rule(op: Operation, x: Node, axis: Node) -> Node:
        x, along = (x.reshape([x.size]), 0) if op["flatten"] else (x, _number(axis))
        shape = np.delete(x.shape, along)
        return Node(kind, [x], shape, np.int64, axis=along, keepdims=0).astype(op.dtype)

    return rule


def _cumsum(op: Operation, x: Node, axis: Node, backward: bool = False) -> Node:
    x, along = (x.reshape([x.size]), 0) if op["flatten"] else (x, _number(axis))
    way = {"exclusive": int(op["exclusive"]), "reverse": int(op["reverse"] != backward)}
    return Node("CumSum", [x, integers(along)], x.shape, x.dtype, **way)


def _slices(op: Operation, starts: Any, ends: Any, steps: Any = None) -> list[tuple[int, slice]]:
    strides = [1] * len(op["axes"]) if steps is None else _numbers(steps)
    return list(zip(op["axes"], map(slice, _numbers(starts), _numbers(ends), strides), strict=True))


def _slice(op: Operation, x: Node, *bounds: Any) -> Node:
    for axis, part in _slices(op, *bounds):
        x = x.cut(axis, part)
    return x


def _slice_grad(op: Operation, x: Node, dy: Node, *bounds: Any) -> Node:
    dy = dy.reshape(_slice(op, x, *bounds).shape)
    for axis, part in _slices(op, *bounds):
        shape = list(dy.shape)
        shape[axis] = x.shape[axis]
        dy = _take_grad(shape, integers(range(x.shape[axis])[part]), dy, axis)
    return dy


def _take_grad(shape: Sequence[int], index: Node, dy: Node, axis: int) -> Node:
    axis %= len(shape)
    dy = dy.reshape([*shape[:axis], index.size, *shape[axis + 1 :]])
    return scatter_add(shape, index.reshape([index.size] + [1] * (len(shape) - axis - 1)), dy, axis)


def _split(op: Operation, x: Node, sizes: Any, axis: Node) -> list[Node]:
    known, along = _numbers(sizes), _number(axis)
    return x.split(along, [size if size >= 0 else x.shape[along] - sum(known) - 1 for size in known])


def _unbind(x: Node, axis: int) -> list[Node]:
    return [x.take(integers(i), axis) for i in range(x.shape[axis])]


def _stack(op: Operation, parts: list[Node]) -> Node:
    shape = list(op.shape)
    shape[op["axis"]] = 1
    if op["axis"] == 0 and parts[0].ndim:  # One reshape of the whole serves for those of all parts.
        return nodes.concatenate(parts, 0)
    return nodes.concatenate([one.reshape(shape) for one in parts], op["axis"])


def _tile_grad(op: Operation, x: Node, dy: Node, repeats: Any) -> Node:
    sizes = [1] * (dy.ndim - x.ndim) + list(x.shape)
    pairs = [one for whole, size in zip(dy.shape, sizes, strict=True) for one in (whole // size, size)]
    return dy.reshape(pairs).reduce("ReduceSum", range(0, len(pairs), 2))


def _pad(x: Node, paddings: Sequence[int], fill: Node) -> Node:
    before, after = paddings[::2], paddings[1::2]
    shape = map(sum, zip(x.shape, before, after, strict=True))
    return Node("Pad", [x, integers([*before, *after]), _scalar(fill, x)], shape, x.dtype)


def _triangle(upper: int) -> Callable[..., Node]:
    return lambda op, x: Node("Trilu", [x, integers(op["diagonal"])], x.shape, x.dtype, upper=upper)


def _dropout(op: Operation, x: Node, p: Node) -> Node:
    if not op["is_test"]:
        raise NotImplementedError("it has a dropout in train mode")
    return x if op["mode"] == "upscale_in_train" else x * (1 - _number(p))


def _embedding(op: Operation, index: Node, rows: Node) -> Node:
    """Zero the rows, or the gradients of the rows, that were looked up at `padding_idx`."""
    if op["padding_idx"] == -1:
        return rows
    return where(index.apply("Equal", op["padding_idx"]).reshape([*index.shape, 1]), 0, rows)


def _checked(index: Node, count: int) -> Node:
    """Return the indices, or fail in the run if one is negative or too large, as eager Paddle does."""
    return constant(range(count), index.dtype).take(where(index.apply("Less", 0), count, index), 0)


def _one_hot(index: Node, count: int) -> Node:
    column = _checked(index, count).reshape([*index.shape, 1])
    return column.apply("Equal", constant(range(count), index.dtype)).astype(np.float32)


def _log_softmax(x: Node, axis: int) -> Node:
    """Paddle raises each logit to at least the largest minus 64, so that one of -inf does no harm."""
    exact = Node("LogSoftmax", [x], x.shape, x.dtype, axis=axis)
    return exact.apply("Max", exact.reduce("ReduceMax", [axis]) - 64)


def _labels(op: Operation, label: Node, x: Node) -> Node:
    """Return the labels of a cross-entropy as probabilities. Those of an ignored label are all 0."""
    if not op["use_softmax"] or op["axis"] not in (-1, x.ndim - 1):
        raise NotImplementedError("graphs have a cross-entropy only of logits along the last axis")
    if op["soft_label"]:
        return label
    counts = label.apply("Equal", op["ignore_index"]).apply("Not")
    return _one_hot(where(counts, label, 0).reshape(x.shape[:-1]), x.shape[-1]) * counts.astype(x.dtype)


def _cross_entropy(op: Operation, x: Node, label: Node) -> tuple[Node, Node]:
    log_probs = _log_softmax(x, -1)
    return log_probs.apply("Exp"), -1 * (_labels(op, label, x) * log_probs).reduce("ReduceSum", [-1])


def _put_along_axis(op: Operation, x: Node, index: Node, values: Node) -> Node:
    if op["reduce"] != "add" or not op["include_self"]:
        raise NotImplementedError("graphs have put_along_axis only with reduce='add'")
    return x + scatter_add(x.shape, index, values, op["axis"])


def _log1p(x: Node) -> Node:
    """Return log(1 + x), with a factor that undoes the rounding of 1 + x."""
    rounded = (1 + x) - 1
    return where(rounded.apply("Equal", 0), x, (1 + x).apply("Log") * (x / rounded))


def _logit(op: Operation, x: Node) -> Node:
    x = x.apply("Clip", op["eps"], 1 - op["eps"]) if op["eps"] else x
    return (x / (1 - x)).apply("Log")


def _within(x: Node, low: Node | float, high: Node | float, dy: Node, closed: bool = True) -> Node:
    """Return `dy` where `x` lies between the bounds, and else 0."""
    above, below = ("GreaterOrEqual", "LessOrEqual") if closed else ("Greater", "Less")
    return where(x.apply(above, low).apply("And", x.apply(below, high)), dy, 0)


def _is_positive(y: Node) -> Node:
    """Return 1 where a ReLU's result is positive, and else 0. A comparison and a cast take longer."""
    return y.apply("HardSigmoid", alpha=3e38, beta=0.0)


_SAME = "abs ceil cos erf exp floor log reciprocal relu sigmoid sign sin sqrt tanh"
_RENAMED = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "elementwise_pow": "Pow"},
    **{"minimum": "Min", "maximum": "Max", "equal": "Equal", "isnan": "IsNaN", "isinf": "IsInf"},
    **{"less_than": "Less", "less_equal": "LessOrEqual"},
    **{"greater_than": "Greater", "greater_equal": "GreaterOrEqual"},
}
_COPIES = "assign share_data_ reshape flatten squeeze unsqueeze"
"""These give the elements of their first operand, in the shape of their result."""

RULES: dict[str, Callable[..., Any]] = {
    # Constants and random numbers.
    "full": lambda op: full(op.shape, op["value"], op.dtype),
    "full_int_array": lambda op: integers(op["value"]),
    "full_like": lambda op, x, value: _scalar(value, constant(0, op.dtype)).expand(x.shape),
    "full_with_tensor": lambda op, value, shape: value.reshape(()).astype(op.dtype).expand(_numbers(shape)),
    "assign_value": lambda op: constant(np.reshape(op["values"], op.shape), op.dtype),
    "assign_value_": lambda op, x: constant(np.reshape(op["values"], op.shape), op.dtype),
    "arange": lambda op, *bounds: constant(np.arange(*map(_number, bounds)), op.dtype),
    "eye": lambda op, rows, columns: constant(np.eye(*op.shape), op.dtype),
    "shape64": lambda op, x: integers(x.shape),
    "numel": lambda op, x: integers(x.size),
    "uniform": lambda op, _, *ends: _draw(
        op, _C_ops.uniform, op.shape, op["dtype"], *_numbers(ends), op["seed"]
    ),
    "gaussian": lambda op, _: _draw(
        op, _C_ops.gaussian, op.shape, op["mean"], op["std"], op["seed"], op["dtype"]
    ),
    "randint": lambda op, _: _draw(op, _C_ops.randint, op["low"], op["high"], op.shape, op["dtype"]),
    "standard_gamma": _by_paddle(paddle.standard_gamma, draws=True),
    "bernoulli": _by_paddle(paddle.bernoulli, draws=True),
    # Elementwise functions.
    **{name: _operator(name.title()) for name in _SAME.split()},
    **{name: _operator(kind) for name, kind in _RENAMED.items()},
    **{
        f"{group}_{name}": lambda op, *flags, name=name: nodes.elementwise(name.title(), *flags)
        for group in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
    "not_equal": lambda op, x, y: x.apply("Equal", y).apply("Not"),
    "isfinite": lambda op, x: x.apply("Abs").apply("Less", math.inf),
    "cast": lambda op, x: x.astype(op.dtype),
    "scale": _scale,
    "add_n": lambda op, parts: nodes.elementwise("Sum", *parts),
    "where": lambda op, condition, x, y: where(condition, x, y),
    "where_grad": lambda op, condition, x, y, dy: (where(condition, dy, 0), where(condition, 0, dy)),
    "masked_fill": lambda op, x, mask, value: where(mask, value.astype(x.dtype), x),
    "masked_fill_grad": lambda op, x, mask, value, dy: (
        where(mask, 0, dy).sum_to(x.shape),
        where(mask, dy, 0).sum_to(value.shape),
    ),
    "clip": lambda op, x, low, high: x.apply("Clip", _scalar(low, x), _scalar(high, x)),
    "clip_grad": lambda op, x, dy, low, high: _within(x, _scalar(low, x), _scalar(high, x), dy),
    "minimum_grad": _choice_grad("Less"),
    "maximum_grad": _choice_grad("Greater"),
    "hardtanh": lambda op, x: x.apply("Clip", op["t_min"], op["t_max"]),
    "hardtanh_grad": lambda op, x, dy: _within(x, op["t_min"], op["t_max"], dy, closed=False),
    "relu_grad": lambda op, y, dy: dy * _is_positive(y),
    "square": lambda op, x: x * x,
    "square_grad": lambda op, x, dy: 2 * dy * x,
    "pow": lambda op, x: x * x if op["y"] == 2 else x.apply("Pow", op["y"]),
    "rsqrt": lambda op, x: 1 / x.apply("Sqrt"),
    "reciprocal_grad": lambda op, y, dy: -1 * dy * y * y,
    "expm1": lambda op, x: (0.5 * x).apply("Tanh") * (x.apply("Exp") + 1),  # exp(x) - 1 would cancel.
    "expm1_grad": lambda op, y, dy: dy * (y + 1),
    "log1p": lambda op, x: _log1p(x),
    "log1p_grad": lambda op, x, dy: dy / (1 + x),
    "logit": _logit,
    "logit_grad": lambda op, x, dy: _within(x, op["eps"], 1 - op["eps"], dy / (x * (1 - x))),
    "atanh": _operator("Atanh"),
    "atanh_grad": lambda op, x, dy: dy / (1 - x * x),
    "softplus": lambda op, x: (op["beta"] * x).apply("Softplus") / op["beta"],
    "softplus_grad": lambda op, x, dy: dy * (op["beta"] * x).apply("Sigmoid"),
    "logsigmoid": lambda op, x: -1 * (-1 * x).apply("Softplus"),
    "logsigmoid_grad": lambda op, x, dy: dy * (-1 * x).apply("Sigmoid"),
    "leaky_relu": _operator("LeakyRelu", alpha="negative_slope"),
    "leaky_relu_grad": lambda op, x, dy: where(x.apply("Less", 0), dy * op["negative_slope"], dy),
    "softsign_grad": lambda op, x, dy: dy / ((size := 1 + x.apply("Abs")) * size),
    "selu": _operator("Selu", alpha="alpha", gamma="scale"),
    "selu_grad": lambda op, y, dy: (
        dy * where(y.apply("Greater", 0), op["scale"], y + op["scale"] * op["alpha"])
    ),
    "mish": _operator("Mish"),
    "mish_grad": lambda op, x, dy: (
        dy * ((t := x.apply("Softplus").apply("Tanh")) + x * (1 - t * t) * x.apply("Sigmoid"))
    ),
    "lgamma": _by_paddle(paddle.lgamma),
    "lgamma_grad": lambda op, x, dy: dy * _by_paddle(paddle.digamma)(op, x),
    "digamma": _by_paddle(paddle.digamma),
    "digamma_grad": lambda op, x, dy: dy * _by_paddle(lambda x: paddle.polygamma(x, 1))(op, x),
    "huber_loss_grad": lambda op, error, dy: (
        (d_label := dy * error.apply("Clip", -op["delta"], op["delta"])) * -1,
        d_label,
    ),
    "dropout": lambda op, x, seed, p: (_dropout(op, x, p), full(x.shape, 1, np.uint8)),
    "dropout_grad": lambda op, mask, dy, p: _dropout(op, dy, p),
    # Products and reductions.
    "matmul": lambda op, x, y: matmul(x, y, op["transpose_x"], op["transpose_y"]),
    "bmm_grad": lambda op, x, y, dy: (matmul(dy, y, transpose_y=True), matmul(x, dy, transpose_x=True)),
    "addmm": lambda op, bias, x, y: Node(
        "Gemm", [x, y, bias], op.shape, op.dtype, alpha=op["alpha"], beta=op["beta"]
    ),
    "addmm_grad": lambda op, bias, x, y, dy: (
        dy.sum_to(bias.shape) * op["beta"],
        matmul(dy, y, transpose_y=True) * op["alpha"],
        matmul(x, dy, transpose_x=True) * op["alpha"],
    ),
    "sum": _reduction("ReduceSum"),
    "reduce_as": lambda op, x, like: x.sum_to(like.shape),
    "mean": _reduction("ReduceMean"),
    "mean_all_grad": lambda op, x, dy: (dy / x.size).expand(x.shape),
    **dict.fromkeys(("max", "amax"), _reduction("ReduceMax")),
    **dict.fromkeys(("min", "amin"), _reduction("ReduceMin")),
    **dict.fromkeys(("amax_grad", "amin_grad"), lambda op, x, y, dy: _extreme_grad(x, y, dy, op["axis"])),
    **dict.fromkeys(("max_grad", "min_grad"), lambda op, x, y, dy, at: _extreme_grad(x, y, dy, _numbers(at))),
    "all": _of_flags("ReduceMin"),
    "any": _of_flags("ReduceMax"),
    "argmax": _arg("ArgMax"),
    "argmin": _arg("ArgMin"),
    "logsumexp": _reduction("ReduceLogSumExp"),
    "logsumexp_grad": lambda op, x, y, dy: (
        _unreduced(dy, x, op["axis"]) * (x - _unreduced(y, x, op["axis"])).apply("Exp")
    ),
    "softmax": lambda op, x: Node("Softmax", [x], x.shape, x.dtype, axis=op["axis"]),
    "log_softmax": lambda op, x: _log_softmax(x, op["axis"]),
    "cross_entropy_with_softmax": _cross_entropy,
    "cross_entropy_with_softmax_grad": lambda op, label, probs, dy: (
        dy * (probs * (wanted := _labels(op, label, probs)).reduce("ReduceSum", [-1]) - wanted)
    ),
    "log_softmax_grad": lambda op, y, dy: dy - y.apply("Exp") * dy.reduce("ReduceSum", [op["axis"]]),
    "cumsum": lambda op, x, axis: _cumsum(op, x.astype(op.dtype), axis),
    "cumsum_grad": lambda op, x, dy, axis: _cumsum(op, dy, axis, backward=True),
    # Shapes and indices.
    **dict.fromkeys(_COPIES.split(), lambda op, x, *_: x),
    **{f"{name}_grad": lambda op, x, dy, *_: dy for name in ("reshape", "flatten", "squeeze", "unsqueeze")},
    "builtin.combine": lambda op, *parts: list(parts),
    "builtin.split": lambda op, parts: tuple(parts),
    "builtin.slice": lambda op, parts: parts[op["index"]],
    "transpose": lambda op, x: x.transpose(op["perm"]),
    "expand": lambda op, x, shape: x.expand(op.shape),
    "expand_as": lambda op, x, *_: x.expand(op.shape),
    **dict.fromkeys(("expand_grad", "expand_as_grad"), lambda op, x, dy, *_: dy.sum_to(x.shape)),
    "tile": lambda op, x, repeats: Node(
        "Tile",
        [x := x.reshape([1] * (len(op.shape) - x.ndim) + [*x.shape]), integers(np.divide(op.shape, x.shape))],
        op.shape,
        op.dtype,
    ),
    "broadcast_tensors": lambda op, xs: [x.expand(np.broadcast_shapes(*(y.shape for y in xs))) for x in xs],
    "tile_grad": _tile_grad,
    "concat": lambda op, parts, axis: nodes.concatenate(parts, _number(axis)),
    "concat_grad": lambda op, parts, dy, axis: dy.split(i := _number(axis), [x.shape[i] for x in parts]),
    "stack": _stack,
    "stack_grad": lambda op, parts, dy: _unbind(dy, op["axis"]),
    "split": _split,
    "split_with_num": lambda op, x, axis: x.split(i := _number(axis), [x.shape[i] // op["num"]] * op["num"]),
    "unbind": lambda op, x: _unbind(x, op["axis"]),
    **dict.fromkeys(("slice", "strided_slice"), _slice),
    **dict.fromkeys(("slice_grad", "strided_slice_grad"), _slice_grad),
    "pad": lambda op, x, fill: _pad(x, op["paddings"], fill),
    "pad_grad": lambda op, x, dy, fill: _pad(dy, [-size for size in op["paddings"]], fill),
    **dict.fromkeys(("tril", "tril_grad"), _triangle(upper=0)),
    **dict.fromkeys(("triu", "triu_grad"), _triangle(upper=1)),
    "one_hot": lambda op, x, count: _one_hot(x, _number(count)),
    "gather": lambda op, x, index, axis: x.take(index, _number(axis)),
    "gather_grad": lambda op, x, index, dy, axis: _take_grad(x.shape, index, dy, _number(axis)),
    "index_select": lambda op, x, index: x.take(index, op["axis"]),
    "index_select_grad": lambda op, x, index, dy: _take_grad(x.shape, index, dy, op["axis"]),
    "embedding": lambda op, index, table: _embedding(
        op, index, table.take(_checked(index, table.shape[0]), 0)
    ),
    "embedding_grad": lambda op, index, table, dy: _take_grad(
        table.shape, index, _embedding(op, index, dy), 0
    ),
    "take_along_axis": lambda op, x, at: Node("GatherElements", [x, at], at.shape, x.dtype, axis=op["axis"]),
    "take_along_axis_grad": lambda op, x, index, dy: scatter_add(x.shape, index, dy, op["axis"]),
    "put_along_axis": _put_along_axis,
    "put_along_axis_grad": lambda op, x, index, values, y, dy: (dy, RULES["take_along_axis"](op, dy, index)),
    "index_add": lambda op, x, index, values: x + _take_grad(x.shape, index, values, op["axis"]),
    "index_add_grad": lambda op, index, values, dy: (dy, dy.take(index, op["axis"])),
    "gather_nd": lambda op, x, index: Node("GatherND", [x, index.astype(np.int64)], op.shape, op.dtype),
    "gather_nd_grad": lambda op, x, index, dy: Node(
        "ScatterND",
        [full(x.shape, 0, x.dtype), index.astype(np.int64), dy],
        x.shape,
        x.dtype,
        reduction="add",
    ),
}
"""The rule of each operation takes the operation and its operands' nodes, and gives its results' nodes."""
