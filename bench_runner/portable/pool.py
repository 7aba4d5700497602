"""Lends each call an object that no other call is using. This module imports no torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Pool(Generic[T]):
    """Makes a further object only when all are in use. Once there are `most`, a further call waits for one."""

    def __init__(self, make: Callable[[], T], most: int, ready: list[T]) -> None:
        self._make = make
        self._free = ready
        self._places = threading.Semaphore(most)

    def add_spare(self) -> None:
        """Makes an object now, which is lent only when the others are in use."""
        self._free.insert(0, self._make())

    @contextmanager
    def lent(self) -> Iterator[T]:
        with self._places:
            try:
                member = self._free.pop()
            except IndexError:
                member = self._make()
            try:
                yield member
            finally:
                self._free.append(member)
