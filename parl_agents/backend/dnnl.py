"""The oneDNN library that Paddle ships, and never calls in eager mode, through its C interface.

A `Program` is a list of oneDNN's operations on fixed shapes. Running it costs one call for each.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_float, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from parl_agents.errors import TrainingError

# The constants of dnnl_types.h.
FLOAT32, BFLOAT16 = 3, 2
SRC, DST, WEIGHTS, BIAS, DIFF_SRC, DIFF_DST, DIFF_WEIGHTS, DIFF_BIAS = 1, 17, 33, 41, 129, 145, 161, 169
FORWARD, DIRECT, RELU, RELU_FROM_OUTPUT = 64, 1, 0x20, 0x100
_SCRATCHPAD, _ANY_LAYOUT, _QUERY_ARGUMENT, _CPU, _IN_ORDER, _OWN_SCRATCHPAD = 80, 1, 255, 1, 1, 1
_ISA_AVX512, _ISA_WITH_BFLOAT16 = 0x27, 0xE7
_ALIGNMENT = 64


@functools.cache
def library() -> Any:
    """Load oneDNN, or return None unless Paddle ships version 3. Only running an operation frees the GIL."""
    path = str(Path(paddle.__file__).parent / "libs" / "libdnnl.so.3")
    try:
        found: Any = ctypes.PyDLL(path)
    except OSError:
        return None
    found.dnnl_primitive_execute = ctypes.CDLL(path).dnnl_primitive_execute
    found.dnnl_primitive_desc_query_md.restype = c_void_p
    found.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    return found


def has_avx512() -> bool:
    """Return whether oneDNN uses AVX-512 on this CPU."""
    return _has(_ISA_AVX512)


def has_bfloat16() -> bool:
    """Return whether the CPU multiplies bfloat16 itself. Emulated, it is slower than float32."""
    return _has(_ISA_WITH_BFLOAT16)


@functools.cache
def _has(instructions: int) -> bool:
    return bool(library()) and library().dnnl_get_effective_cpu_isa() & instructions == instructions


def numbers(values: Sequence[int]) -> Any:
    """Return a shape or strides as oneDNN's array of dimensions."""
    return (ctypes.c_int64 * 12)(*values)


class Memory(NamedTuple):
    """One of oneDNN's memory objects, with the others that read the same bytes."""

    layout: c_void_p
    handle: c_void_p
    aliases: list[Memory]

    def point_at(self, address: int) -> None:
        """Point this memory and its aliases at an address."""
        library().dnnl_memory_set_data_handle(self.handle, c_void_p(address))
        for alias in self.aliases:
            alias.point_at(address)


class _Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", c_void_p))


class Builder:
    """Makes oneDNN's objects, which live as long as it does."""

    def __init__(self) -> None:
        self._made: list[tuple[str, c_void_p]] = []
        self._arrays: list[np.ndarray] = []
        self.size = 0
        """The size of all `inside` memory, in bytes."""
        weakref.finalize(self, _destroy, self._made).atexit = False
        self.engine = self.make("engine", "engine_create", _CPU, ctypes.c_size_t(0))
        self.stream = self.make("stream", "stream_create", self.engine, _IN_ORDER)

    def make(self, kind: str, function: str, *arguments: Any) -> c_void_p:
        """Call `dnnl_FUNCTION` to create an object of this kind."""
        _call(function, byref(made := c_void_p()), *arguments)
        self._made.append((kind, made))
        return made

    def layout(self, shape: Sequence[int], dtype: int, strides: Sequence[int] | None = None) -> c_void_p:
        """Describe a tensor's memory. Without `strides`, an operation chooses the layout that suits it."""
        how, order = ("tag", _ANY_LAYOUT) if strides is None else ("strides", numbers(strides))
        function = f"memory_desc_create_with_{how}"
        return self.make("memory_desc", function, len(shape), numbers(shape), dtype, order)

    def outside(self, layout: c_void_p) -> Memory:
        """Return memory that is pointed at a tensor before each run."""
        return Memory(layout, self.make("memory", "memory_create", layout, self.engine, None), [])

    def inside(self, layout: c_void_p) -> Memory:
        """Return memory that this builder allocates."""
        self._arrays.append(np.zeros(library().dnnl_memory_desc_get_size(layout) + _ALIGNMENT, np.uint8))
        self.size += len(self._arrays[-1])
        memory, start = self.outside(layout), self._arrays[-1].ctypes.data
        memory.point_at(start + -start % _ALIGNMENT)
        return memory

    def alias(self, memory: Memory, layout: c_void_p) -> Memory:
        """Return memory that reads the same bytes, wherever they are, in another layout."""
        _call("memory_get_data_handle", memory.handle, byref(address := c_void_p()))
        memory.aliases.append(
            Memory(layout, self.make("memory", "memory_create", layout, self.engine, address), [])
        )
        return memory.aliases[-1]

    def ones(self, count: int, dtype: int) -> Memory:
        """Return a matrix with one row of ones."""
        halves = np.ones(count, np.float32).view(np.uint16)
        self._arrays.append(halves[1::2].copy() if dtype == BFLOAT16 else halves)
        memory = self.outside(self.layout((1, count), dtype, (count, 1)))
        memory.point_at(self._arrays[-1].ctypes.data)
        return memory

    def operation(self, name: str, *arguments: Any, relu: bool = False) -> c_void_p:
        """Describe an operation by `dnnl_NAME_primitive_desc_create`. This adds the attributes."""
        attributes = self.make("primitive_attr", "primitive_attr_create")
        # The library's own scratchpad belongs to the thread that made the operation.
        _call("primitive_attr_set_scratchpad_mode", attributes, _OWN_SCRATCHPAD)
        if relu:
            afterwards = self.make("post_ops", "post_ops_create")
            _call("post_ops_append_eltwise", afterwards, RELU, c_float(0), c_float(0))
            _call("primitive_attr_set_post_ops", attributes, afterwards)
        return self.make("primitive_desc", f"{name}_primitive_desc_create", *arguments, attributes)


class Program:
    """Runs operations in order. Between them it converts whatever is not in the layout that they want."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._steps: list[tuple[Any, ...]] = []

    def add(self, operation: c_void_p, inputs: Mapping[int, Memory], outputs: Mapping[int, Memory]) -> None:
        """Append an operation, with its inputs and outputs by their roles."""
        given = {role: self.converted(memory, wanted(operation, role)) for role, memory in inputs.items()}
        for role, memory in outputs.items():
            layout = wanted(operation, role)
            given[role] = memory if _same(memory.layout, layout) else self._builder.inside(layout)
        self._append(operation, given)
        for role, memory in outputs.items():
            if given[role] is not memory:
                self.copy(given[role], memory)

    def converted(self, memory: Memory, layout: c_void_p) -> Memory:
        """Return the memory in this layout, and append a conversion if it needs one."""
        if _same(memory.layout, layout):
            return memory
        self.copy(memory, copy := self._builder.inside(layout))
        return copy

    def run(self) -> None:
        """Execute all operations."""
        execute = library().dnnl_primitive_execute
        for step in self._steps:
            if execute(*step):
                raise TrainingError("oneDNN could not run a layer.")

    def copy(self, source: Memory, target: Memory) -> None:
        """Append a copy, which converts between the two layouts."""
        engine = self._builder.engine
        copy = self._builder.operation("reorder", source.layout, engine, target.layout, engine)
        self._append(copy, {SRC: source, DST: target})

    def _append(self, operation: c_void_p, given: Mapping[int, Memory]) -> None:
        builder = self._builder
        given = {**given, _SCRATCHPAD: builder.inside(wanted(operation, _SCRATCHPAD))}
        arguments = (_Argument * len(given))(
            *(_Argument(role, memory.handle) for role, memory in given.items())
        )
        primitive = builder.make("primitive", "primitive_create", operation)
        self._steps.append((primitive, builder.stream, len(given), arguments))


def wanted(operation: c_void_p, role: int) -> c_void_p:
    """Return the layout in which an operation takes or gives this argument."""
    return c_void_p(library().dnnl_primitive_desc_query_md(operation, _QUERY_ARGUMENT, role))


def _same(layout: c_void_p, other: c_void_p) -> bool:
    return bool(library().dnnl_memory_desc_equal(layout, other))


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), f"dnnl_{function}")(*arguments):
        raise TrainingError(f"oneDNN's {function} failed with status {status}.")


def _destroy(made: list[tuple[str, c_void_p]]) -> None:
    for kind, handle in reversed(made):
        _call(f"{kind}_destroy", handle)
