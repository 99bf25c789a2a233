"""`PerThread`: a value of which each thread has its own."""

import threading
from typing import Generic, TypeVar

Value = TypeVar("Value")


class PerThread(Generic[Value]):
    """torch.compile can trace `get`, which it cannot do for a `ContextVar` or a subclass of `threading.local`.

    Attributes:
        default: What a thread gets while it has no value of its own.
    """

    def __init__(self, default: Value) -> None:
        self.reset(default)

    def reset(self, default: Value) -> None:
        """Drop the values of all threads."""
        self.default, self._local = default, threading.local()

    def get(self) -> Value:
        own = getattr(self._local, "value", None)
        return self.default if own is None else own

    def swap(self, value: Value | None) -> Value | None:
        """Set this thread's value, or drop it with None. Returns the one that the thread had."""
        previous, self._local.value = getattr(self._local, "value", None), value
        return previous
