"""A cache for results that are computed from more than their key."""

from collections.abc import Callable


class BoundedCache[Key, Item]:
    """Keeps the `capacity` most recently used items. Unlike `lru_cache`, it holds no arguments."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._items = capacity, dict[Key, Item]()

    def get_or_create(self, key: Key, create: Callable[[], Item]) -> Item:
        """The item for `key`, from `create()` if there is none."""
        item = self._items.pop(key, None)
        self._items[key] = item = create() if item is None else item
        if len(self._items) > self._capacity:
            self._items.pop(list(self._items)[0], None)  # noqa: RUF015 (threads may change it)
        return item
