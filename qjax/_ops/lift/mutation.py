"""A function is traced on copies of its arguments. What it stores there goes to the originals.

That is how a stateful model keeps its cache, its statistics and its random counts.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey


class Snapshot(NamedTuple):
    """A pytree's nodes as they were, by identity."""

    node: Any
    leaves: list[Any]
    children: dict[Any, "Snapshot | None"]  # None for one that each flattening computes anew.

    @classmethod
    def of(cls, node: Any) -> "Snapshot":
        again = _children(node)
        children: dict[Any, Snapshot | None] = {}
        for key, child in _children(node).items():
            lasts = child is again[key] or _same(*map(jax.tree.leaves, (child, again[key])))
            children[key] = cls.of(child) if lasts else None
        return cls(node, jax.tree.leaves(node), children)

    def changes(self, node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
        """Each place under `node` that has been assigned to since, with its value."""
        if _same(jax.tree.leaves(node), self.leaves):
            return
        if node is not self.node:
            yield path, node
            return
        for key, child in _children(node).items():
            if before := self.children.get(key, _ABSENT):
                yield from before.changes(child, (*path, key))


_ABSENT = Snapshot(None, [], {})


def assign(tree: Any, path: KeyPath, value: Any) -> None:
    *above, last = path
    for key in above:
        tree = _children(tree)[key]
    if isinstance(last, GetAttrKey):
        setattr(tree, last.name, value)
    elif isinstance(last, DictKey):
        tree[last.key] = value
    elif isinstance(last, SequenceKey):
        tree[last.idx : last.idx + 1] = [value]
    if not _same(jax.tree.leaves(_children(tree).get(last)), jax.tree.leaves(value)):
        raise TypeError(
            f"The lifted function changes a {type(tree).__name__} among its arguments, but that "
            f"takes no assignment to {last}. Have the function return what it has changed."
        )


def _same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _children(node: Any) -> dict[Any, Any]:
    found = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {path[0]: child for path, child in found if path}
