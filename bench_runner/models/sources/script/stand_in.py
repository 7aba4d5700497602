"""What a recorded module holds in the place of a lock or an open file. Recordings refer to it by this name."""

from typing import Self


class StandIn:
    """A lock that is always free, and a file that keeps nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def acquire(self, *args: object, **kwargs: object) -> bool:
        return True

    def release(self) -> None:
        pass

    def write(self, text: str | bytes) -> int:
        return len(text)

    def flush(self) -> None:
        pass
