"""QArray, and the only code that knows how its words are stored, viewed, cut and sharded."""

from qjax.formats.qarray.array import QArray, TransposedQArray, is_qarray
from qjax.formats.qarray.structure import Structure

# Users' pickles name these classes by this package.
__all__ = ["QArray", "Structure", "TransposedQArray", "is_qarray"]
