"""QArray, and the only code that knows how its words are stored, viewed, cut and sharded."""

from qjax.formats.qarray.arranged import ArrangedQArray, TransposedQArray
from qjax.formats.qarray.array import QArray, is_qarray
from qjax.formats.qarray.axes import Arrangement
from qjax.formats.qarray.structure import Structure

# Users' pickles name these classes by this package.
__all__ = ["ArrangedQArray", "Arrangement", "QArray", "Structure", "TransposedQArray", "is_qarray"]
