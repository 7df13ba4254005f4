"""SOAP: Adam in the eigenbases of the gradient's covariances (Vyas et al., 2025).

Neighbouring pixels and features are correlated, so a few directions take up most of each of Adam's steps.
After the rotation, Adam's scaling gives each direction its share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

LONGEST_SIDE = 600
"""A longer side of a weight matrix is not rotated, since that would cost more than the gradient."""
_MEASURE_EVERY, _COVARIANCE_DECAY = 4, 0.96
"""The covariances take in every fourth gradient, and decay by this factor each time."""
_REFRESH_EVERY = 64
"""The eigenvectors are computed at this interval, and also at steps 0, 4, 8, 16 and 32."""
_ROWS, _COLUMNS = "rows", "columns"


class Eigenbases:
    """Holds the bases Q_L and Q_R of one parameter, which is read as a matrix [first axis, other axes].

    Args:
        shape: The parameter's shape. A vector is not rotated.
        state: The arrays that `tensors` held when they were stored, if any.
    """

    def __init__(self, shape: Sequence[int], state: Mapping[str, np.ndarray]) -> None:
        self.shape = [math.prod(shape[:1]), math.prod(shape[1:])]
        sides = zip((_ROWS, _COLUMNS), self.shape, strict=True)
        sizes = {side: size for side, size in sides if size <= LONGEST_SIDE and min(self.shape) > 1}
        self._steps = paddle.to_tensor(state.get("steps", [0]), "int64")
        self._covariances = {
            side: paddle.to_tensor(state.get(f"covariance_of_{side}", np.zeros((size, size))), "float32")
            for side, size in sizes.items()
        }
        self._bases = {
            side: paddle.to_tensor(state.get(f"basis_of_{side}", np.eye(size)), "float32")
            for side, size in sizes.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        """Return the state by name. It changes only in place."""
        covariances = {f"covariance_of_{side}": one for side, one in self._covariances.items()}
        bases = {f"basis_of_{side}": one for side, one in self._bases.items()}
        return {"steps": self._steps} | covariances | bases

    def rotated(self, matrix: Tensor, back: bool = False) -> Tensor:
        """Return Q_Lᵀ G Q_R, or with `back` its inverse Q_L G Q_Rᵀ."""
        for side, basis in self._bases.items():
            matrix = _in_basis(matrix, basis, side, back)
        return matrix

    def follow(self, gradient: Tensor, mean: Tensor, mean_square: Tensor) -> None:
        """Take note of a gradient. When the bases change, carry Adam's two moments over to the new ones."""
        steps = self._steps.item()
        self._steps.fill_(steps + 1)
        if steps % _MEASURE_EVERY:
            return
        for side, covariance in self._covariances.items():
            product = paddle.matmul(gradient, gradient, side == _COLUMNS, side == _ROWS)
            covariance.scale_(_COVARIANCE_DECAY).add_(product.scale_(1 - _COVARIANCE_DECAY))
            if steps % _REFRESH_EVERY == 0 or steps.bit_count() == 1:
                basis = paddle.to_tensor(np.ascontiguousarray(np.linalg.eigh(covariance.numpy())[1]))
                change = paddle.matmul(self._bases[side], basis, transpose_x=True)
                paddle.assign(basis, self._bases[side])
                paddle.assign(_in_basis(mean, change, side), mean)
                # Variances add up by the squares, if the old directions were uncorrelated.
                paddle.assign(_in_basis(mean_square, change.square(), side), mean_square)


def _in_basis(matrix: Tensor, basis: Tensor, side: str, back: bool = False) -> Tensor:
    if side == _ROWS:
        return paddle.matmul(basis, matrix, transpose_x=not back)
    return paddle.matmul(matrix, basis, transpose_y=back)
