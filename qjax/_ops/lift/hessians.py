"""The Hessian `x.T @ x` of each of a model's matrices, collected as many at a time as fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax._ops.feedback import Hessian
from qjax._ops.lift.calibration import Calibration, MeanSquares, Recorder, Tied, distinct_rows

MOST_BYTES = 2 * 10**9
_BAND = 512  # Rows of a Hessian that are updated at once, so that the update is no second one.


class _Matrix(NamedTuple):
    """The first of the matrices that have one input."""

    tied: Tied
    slots: np.ndarray
    tokens: int

    @property
    def nbytes(self) -> int:
        return 4 * len(self.slots) ** 2


class HessianCache:
    """Runs the model when it is asked for a Hessian that it lacks, for that one and the next."""

    def __init__(self, calibration: Calibration, squares: MeanSquares) -> None:
        self._calibration = calibration
        self._inputs: dict[tuple[Tied, int], bytes] = {}
        self._firsts: dict[bytes, _Matrix] = {}
        for tied in calibration.layouts:
            for index, slots in enumerate(calibration.slots_by_matrix(tied)):
                matrix = _Matrix(tied, slots, squares.tokens(slots))
                if (key := squares.fingerprint(slots)) and matrix.nbytes <= MOST_BYTES:
                    self._inputs[tied, index] = key
                    self._firsts.setdefault(key, matrix)
        self._held: dict[bytes, np.ndarray] = {}
        self._latest: dict[bytes, Hessian] = {}

    def get(self, tied: Tied, index: int) -> Hessian | None:
        """That of one matrix of an array's stack, unless no activation has met it."""
        if (key := self._inputs.get((tied, index))) is None:
            return None
        if key not in self._latest:
            self._latest.clear()
            if key not in self._held:
                self._held.clear()
                self._held = self._collect(self._due_from((tied, index)))
            self._latest[key] = Hessian(self._held[key])
        return self._latest[key]

    def _due_from(self, first: tuple[Tied, int]) -> dict[bytes, _Matrix]:
        due, room = {}, MOST_BYTES
        for key in list(self._inputs.values())[list(self._inputs).index(first) :]:
            if key not in due:
                if (room := room - self._firsts[key].nbytes) < 0:
                    break
                due[key] = self._firsts[key]
        return due

    def _collect(self, matrices: Mapping[bytes, _Matrix]) -> dict[bytes, np.ndarray]:
        sums = _Sums(self._calibration, list(matrices.values())).collect()
        for matrix, hessian in zip(matrices.values(), sums, strict=True):
            _mirror(hessian)
            # The fewer the tokens for each column, the more of the correlations are chance.
            np.fill_diagonal(hessian, hessian.diagonal() * (1 + len(hessian) / matrix.tokens))
        return dict(zip(matrices, sums, strict=True))


class _Sums(Recorder):
    """One pass over the batches. The host adds up, since only it can tell which matrix is met."""

    def __init__(self, calibration: Calibration, matrices: list[_Matrix]) -> None:
        super().__init__(calibration, (matrix.tied for matrix in matrices))
        self._firsts = [int(matrix.slots[0]) for matrix in matrices]
        self._owners = np.full(sum(slots.size for slots in calibration.slots.values()), -1)
        self._hessians = [np.zeros((len(m.slots), len(m.slots)), np.float32) for m in matrices]
        for owner, matrix in enumerate(matrices):
            self._owners[matrix.slots] = owner

    def collect(self) -> list[np.ndarray]:
        """JAX's caches keep the callbacks, and so this object, which must let go of the result."""
        try:
            for _ in self._run("collecting Hessians"):
                pass
            return self._hessians
        finally:
            self._hessians = []

    def record(self, slots: jax.Array, x: jax.Array) -> None:
        jax.debug.callback(lambda slots, x: self._add(slots, np.asarray(x)), slots, x)

    def record_routed(self, slots: jax.Array, x: jax.Array, sizes: jax.Array) -> None:
        def add(slots: Any, x: Any, sizes: Any) -> None:
            self._add(slots, np.split(np.asarray(x), np.asarray(sizes).cumsum()))

        jax.debug.callback(add, slots, x, sizes)

    def _add(self, slots: Any, groups: Any) -> None:
        for group, row in distinct_rows(np.asarray(slots)):
            owners = self._owners[row]
            for owner in np.unique(owners[owners >= 0]):
                own = slice(None) if (owners == owner).all() else owners == owner
                x, columns = np.float32(groups[group][:, own]), row[own] - self._firsts[owner]
                with self._lock:
                    _add_products(self._hessians[owner], columns, x)


def _add_products(hessian: np.ndarray, columns: np.ndarray, x: Any) -> None:
    """Adds `x.T @ x` to the upper triangle. x may have only some of the columns, in any order."""
    if not np.array_equal(columns, np.arange(len(hessian))):
        given, x = x, np.zeros((len(x), len(hessian)), np.float32)
        x[:, columns] = given
    for first in range(0, len(hessian), _BAND):
        hessian[first : first + _BAND, first:] += x[:, first : first + _BAND].T @ x[:, first:]


def _mirror(hessian: np.ndarray) -> None:
    for first in range(0, len(hessian), _BAND):
        hessian[first : first + _BAND, :first] = hessian[:first, first : first + _BAND].T
