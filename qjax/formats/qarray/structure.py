"""The static part of a QArray."""

import dataclasses
import json

from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.qarray.layout import LAYOUT_VERSION

Axes = tuple[str, ...]  # The mesh axes that split one axis of an array.
Spec = tuple[Axes, ...]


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
    """

    __module__ = "qjax.formats.qarray"

    format: Format
    segment_rows: int
    k_padding: int = 0
    indexed_axes: int = 0
    spec: Spec = ()
    dtype: str = "float32"
    permuted: bool = False

    def serialize(self) -> bytes:
        fields = vars(self) | {
            "format": registry.stored_name(self.format),
            "layout": LAYOUT_VERSION,
        }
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
