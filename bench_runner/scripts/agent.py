"""The code that we put inside a script's processes.

An agent, and all that it imports, may need only the standard library and torch, since the script may have another
environment than bench-runner.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NoReturn, Protocol


class AgentContext(Protocol):
    """What an agent may ask of the run that it is part of."""

    options: dict[str, Any]  # as given to `run_script`
    folder: Path  # for large results. All processes share it, and the sandbox leaves it writable.
    launched_s: float  # when the command began, by `time.monotonic`

    def note_call(self) -> None:
        """Says that a module was called. That ends the start-up, and begins the run's stated time. It is cheap."""

    def is_due(self) -> bool:
        """Returns whether the stated time is over. An agent that does not stop soon after is stopped. It is cheap."""

    def stop(self) -> NoReturn:
        """Calls each agent's `finish`, and ends all the script's processes before they run any more of its code."""


class Agent(ABC):
    """One is made in each of the script's processes as soon as it has imported torch, and a new one in each fork.

    The workers of loaders and of the compiler get none.
    """

    def __init__(self, context: AgentContext) -> None:
        self.context = context

    @abstractmethod
    def finish(self) -> Any:
        """Returns what this process has to report, as JSON values, or None.

        It is called once, when the script ends, fails or is stopped, and only if `note_call` was. After a forced stop
        or another rank's, another thread calls it.
        """

    def detach(self) -> None:  # noqa: B027
        """Undoes the agent's patches, in a fork that has inherited it or a process that turns out to be a loader's.

        Other threads are gone after a fork, so it takes no lock and joins nothing. `finish` is then never called.
        """
