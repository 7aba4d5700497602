"""Changes what a library's functions are given."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def change_arguments(owner: Any, name: str, change: Callable[[dict[str, Any]], object]) -> None:
    """Lets `change` edit the arguments of each call by their names, however they were passed."""
    function = getattr(owner, name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def changed(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind_partial(*args, **kwargs)
        change(bound.arguments)
        return function(*bound.args, **bound.kwargs)

    setattr(owner, name, changed)


def force_arguments(owner: Any, name: str, **forced: Any) -> None:
    """Raises TypeError if the function has no such parameter, since the value would be dropped."""
    missing = forced.keys() - inspect.signature(getattr(owner, name)).parameters.keys()
    if missing:
        raise TypeError(f"{name} has no parameter {missing.pop()}")
    change_arguments(owner, name, lambda arguments: arguments.update(forced))


def do_nothing(*args: object, **kwargs: object) -> None:
    pass
