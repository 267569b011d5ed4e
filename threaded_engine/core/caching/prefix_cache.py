"""A radix tree over token keys, whose nodes may hold a cache of everything up to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...contracts.backend import CacheId

Keys: TypeAlias = NDArray[np.int64]


def common_length(a: Keys, b: Keys) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class Match(NamedTuple):
    cache: CacheId | None
    length: int  # of the prefix that `cache` can give
    seen: int  # of the longest prefix in the tree: more than `length` if caches cannot be trimmed


@dataclass(eq=False)
class _Node:
    edge: Keys
    depth: int
    parent: "_Node | None"
    children: dict[int, "_Node"] = field(default_factory=dict)


class _Entry(NamedTuple):
    cache: CacheId
    size: int


class PrefixCache:
    """If caches are `trimmable`, an entry serves all of its prefixes; otherwise only itself.

    Each entry counts in full, although entries may share memory, so the totals are upper bounds.
    """

    def __init__(self, trimmable: bool, release: Callable[[CacheId], None]) -> None:
        self._trimmable, self._release = trimmable, release
        self._root = _Node(np.empty(0, np.int64), 0, None)
        self._entries: dict[_Node, _Entry] = {}  # the least recently used first; every leaf has one
        self.bytes = self.tokens = 0

    def __len__(self) -> int:
        return len(self._entries)

    def match(self, keys: Keys) -> Match:
        node, length, seen = self._find(keys)
        return Match(self._entries[node].cache if node else None, length, seen)

    def touch(self, keys: Keys) -> bool:
        """Whether all of `keys` is cached. If so, it now counts as recently used."""
        node, length, _ = self._find(keys)
        if node is None or length < len(keys):
            return False
        self._entries[node] = self._entries.pop(node)
        return True

    def _find(self, keys: Keys) -> tuple[_Node | None, int, int]:
        last, seen = self._descend(keys)
        if self._trimmable and seen:
            while last not in self._entries:
                last = next(reversed(last.children.values()))
            return last, seen, seen
        node: _Node | None = last
        while node and not (node in self._entries and node.depth <= seen):
            node = node.parent
        return node, node.depth if node else 0, seen

    def insert(self, keys: Keys, cache: CacheId, size: int) -> None:
        """Takes over `cache`. Only for keys that `touch` did not find."""
        node, seen = self._descend(keys)
        if seen < node.depth:
            node = self._split(node, seen)
        if seen < len(keys):
            leaf = _Node(keys[seen:].copy(), len(keys), node)
            node.children[int(keys[seen])] = leaf
            if self._trimmable and node in self._entries:
                self._evict(node)  # the new entry covers it
            node = leaf
        self._entries[node] = _Entry(cache, size)
        self.bytes += size
        self.tokens += node.depth

    def shrink(self, *, max_bytes: float, max_tokens: float, max_entries: float) -> None:
        while self._entries and (
            self.bytes > max_bytes or self.tokens > max_tokens or len(self) > max_entries
        ):
            self._evict(next(iter(self._entries)))

    def _descend(self, keys: Keys) -> tuple[_Node, int]:
        """The last node whose edge was entered, and how many keys matched."""
        node, seen = self._root, 0
        while seen == node.depth < len(keys) and (child := node.children.get(int(keys[seen]))):
            node, seen = child, seen + common_length(child.edge, keys[seen:])
        return node, seen

    @staticmethod
    def _split(node: _Node, depth: int) -> _Node:
        assert node.parent
        cut = len(node.edge) - (node.depth - depth)
        upper = _Node(node.edge[:cut].copy(), depth, node.parent, {int(node.edge[cut]): node})
        node.parent.children[int(node.edge[0])] = upper
        node.edge, node.parent = node.edge[cut:].copy(), upper
        return upper

    def _evict(self, node: _Node) -> None:
        cache, size = self._entries.pop(node)
        self.bytes -= size
        self.tokens -= node.depth
        self._release(cache)
        while node.parent and node not in self._entries and len(node.children) < 2:
            siblings, key = node.parent.children, int(node.edge[0])
            if node.children:
                (child,) = node.children.values()
                child.edge, child.parent = np.concatenate([node.edge, child.edge]), node.parent
                siblings[key] = child
                return
            del siblings[key]
            node = node.parent
