"""The stacks from which a script calls its modules."""

import traceback
from dataclasses import dataclass
from types import CodeType, FrameType

from torch import nn

from bench_runner.profiling.inside.modules import WatchedModule, WatchedModules
from bench_runner.profiling.inside.sites import FORWARD, Site
from bench_runner.profiling.inside.stacks import StackReader
from bench_runner.scripts.place import Place, is_users_file, nearest_place, user_frames

_MOST_CALLERS = 10_000  # Further ones go by their innermost line alone.


@dataclass(eq=False, slots=True)
class Caller:
    """A module, together with the user's lines that lead to its call."""

    module: WatchedModule
    site: Site
    place: Place


class Callers:
    def __init__(self, stacks: StackReader) -> None:
        self.modules = WatchedModules()
        self._stacks = stacks
        self._callers: dict[tuple[object, ...], Caller] = {}
        self._by_stack: dict[tuple[object, ...], tuple[Caller, list[CodeType]]] = {}

    def of(self, called: nn.Module, frame: FrameType) -> Caller:
        """This runs with cold caches, so a known stack is told by its instructions, without reading files or lines."""
        module = self.modules.of(called)
        stack: list[object] = [module]
        outer: FrameType | None = frame
        while outer is not None:
            stack += (id(outer.f_code), outer.f_lasti)
            outer = outer.f_back
        known = self._by_stack.get(tuple(stack))
        if known is not None:
            return known[0]
        caller = self._find(module, frame)
        if len(self._by_stack) < _MOST_CALLERS:  # The code is kept, so that no other takes its id.
            self._by_stack[tuple(stack)] = (caller, [outer.f_code for outer, _ in traceback.walk_stack(frame)])
        return caller

    def _find(self, module: WatchedModule, frame: FrameType) -> Caller:
        key: list[object] = [module]
        outer: FrameType | None = frame
        while outer is not None:
            file = outer.f_code.co_filename
            if is_users_file(file):
                key.append((file, outer.f_lineno))
            outer = outer.f_back
        caller = self._callers.get(tuple(key))
        if caller is not None:
            return caller
        if len(self._callers) >= _MOST_CALLERS:
            del key[2:]
        site = Site(FORWARD, module.name, extends_body=True)
        if module.is_model or not any(other.is_model for other in self.modules.all):
            self._stacks.note_model_call(list(user_frames(frame)))
        return self._callers.setdefault(tuple(key), Caller(module, site, nearest_place(frame)))

    def note_first_model(self) -> None:
        """The modules that came before it, such as transforms, prepare a step."""
        for caller in list(self._callers.values()):
            caller.site.extends_body = caller.module.is_model
