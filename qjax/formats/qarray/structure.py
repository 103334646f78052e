"""The static parts of a QArray: that of its matrices, and that of a view around them."""

import dataclasses
import json

from qjax.formats import registry
from qjax.formats.derivative import differentiable
from qjax.formats.format import Format
from qjax.formats.qarray.layout import LAYOUT_VERSION

Axes = tuple[str, ...]  # The mesh axes that split one axis of an array.
Spec = tuple[Axes, ...]
Sizes = tuple[int, ...]
ANY_SIZE = -1


@dataclasses.dataclass(frozen=True)
class Structure:
    """It holds no shape, because `vmap`, `scan` and `shard_map` change the leaves under it.

    Attributes:
      format: how the leaves decode.
      segment_rows: the rows are stored in segments of this many, each padded to whole tiles.
      k_padding: weights that fill up the last block of each row.
      indexed_axes: in a view `stack[i]`, how many of the stored leading axes the index stands for.
      spec: how `shard` split the last stored axes, ending in N and K. Over automatic mesh axes,
        the leaves' types name the mesh but not this.
      dtype: the name of the type that the weights stand for.
      permuted: whether a leaf says in which order the columns are stored.
      float_leaves: whether leaves beside the words carry the tangents of the float fields.
    """

    __module__ = "qjax.formats.qarray"

    format: Format
    segment_rows: int
    k_padding: int = 0
    indexed_axes: int = 0
    spec: Spec = ()
    dtype: str = "float32"
    permuted: bool = False
    float_leaves: bool = False

    @property
    def leaf_format(self) -> Format:
        """The format whose fields are the words and any float leaves."""
        return differentiable(self.format) if self.float_leaves else self.format

    def serialize(self) -> bytes:
        fields = vars(self) | {
            "format": registry.stored_name(self.format),
            "layout": LAYOUT_VERSION,
        }
        if not self.float_leaves:  # So that a release without them reads it.
            fields.pop("float_leaves", None)
        return json.dumps(fields).encode()

    @classmethod
    def deserialize(cls, data: bytes) -> "Structure":
        fields = json.loads(data)
        if (layout := fields.pop("layout")) != LAYOUT_VERSION:
            raise ValueError(
                f"This QArray was stored in layout {layout}, but this qjax reads layout "
                f"{LAYOUT_VERSION}. Upgrade qjax."
            )
        format, spec = registry.get(fields.pop("format")), fields.pop("spec")
        return cls(format=format, spec=tuple(map(tuple, spec)), **fields)


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """What a view keeps of its `Parts`: only what `vmap`, `scan` and `shard_map` leave as it is.

    Attributes:
      rows, columns: the factors of N and K. That which a split over devices would divide is -1.
      order: of the last axes. Any before them are the stack's first, in their own order.
    """

    __module__ = "qjax.formats.qarray"

    rows: Sizes
    columns: Sizes
    order: Sizes

    @property
    def moved_stack_axes(self) -> int:
        return len(self.order) - len(self.rows) - len(self.columns)

    def __str__(self) -> str:
        """The name of the view's leaves in a checkpoint."""
        words = ["rows", *self.rows, "columns", *self.columns, "axes", *self.order]
        return "_".join("x" if word == ANY_SIZE else str(word) for word in words)


AS_STORED = Arrangement((ANY_SIZE,), (ANY_SIZE,), (0, 1))
TRANSPOSED = Arrangement((ANY_SIZE,), (ANY_SIZE,), (1, 0))
