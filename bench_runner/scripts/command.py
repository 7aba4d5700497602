"""The command line that follows `--`."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.privacy import command_without_secrets
from bench_runner.scripts.programs import (
    EnvPrefix,
    PythonArguments,
    head_of,
    interpreter_of,
    is_python,
    torchrun_through,
)

_GIVE_COMMAND = "Give your command after --, such as: -- python script.py"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_OTHER_LAUNCHERS = ("accelerate", "deepspeed")
_RUN_ELSEWHERE = ("sbatch", "srun", "qsub", "bsub", "ssh", "docker", "podman", "kubectl")
_ISOLATING_FLAGS = "IES"
_SHELL_SCRIPT_BYTES = 2**20


@dataclass(frozen=True)
class ScriptCommand:
    """A command that runs the user's Python program."""

    words: tuple[str, ...]
    folder: Path  # that it runs in

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """Raises UsageError for a command that cannot run."""
        command = cls(tuple(words), Path.cwd())
        if not command.program_words:
            raise UsageError(_GIVE_COMMAND)
        command = command._with_interpreter()
        command._check()
        return command

    def __str__(self) -> str:
        """The command as it may be shown: without its tokens and passwords."""
        return shlex.join(command_without_secrets(self.words))

    @property
    def program_words(self) -> tuple[str, ...]:
        """The words after any `env A=b`, which `environment` has applied."""
        return self.words[EnvPrefix.read(self.words).length :]

    def environment(self) -> dict[str, str]:
        return EnvPrefix.read(self.words).applied()

    @property
    def python(self) -> str | None:
        """The interpreter's path, if the command shows it."""
        words = self._spelled_out()
        if not is_python(words[0]):
            return None
        return self._find(words[0])

    def may_replace_python_path(self) -> bool:
        """Returns whether the command is not Python itself, and it or its shell script mentions PYTHONPATH."""
        if self.python:
            return False
        texts = list(self.program_words)
        for word in texts[:]:
            if os.path.isfile(self.folder / word):  # noqa: PTH113 (A word may be too long for `Path.is_file`.)
                texts.append(head_of(self.folder / word, _SHELL_SCRIPT_BYTES))
        return any("PYTHONPATH" in text for text in texts)

    def through(self, runner: Path) -> Self:
        """Returns the command with an export's `run.py` before the script. Raises UsageError if it has no place."""
        words = self._spelled_out()
        position = _position_of_python(words)
        if position is None:
            raise UsageError(
                f"{self} does not show its Python command, so an export's run.py has no place in it. "
                "Give that command itself after --, such as: -- python script.py"
            )
        before = words[: position + 1]
        after = words[position + 1 :]
        if not is_python(words[position]):
            return self._with_program([*before, *torchrun_through(after, str(runner))])
        arguments = PythonArguments.read(after)
        return self._with_program([*before, *arguments.options, *_target_through(arguments.target, str(runner))])

    def _with_program(self, words: Sequence[str]) -> Self:
        prefix = self.words[: EnvPrefix.read(self.words).length]
        return replace(self, words=(*prefix, *words))

    def _find(self, program: str) -> str | None:
        """Returns a program's absolute path. Links stay, since they are what makes a virtual environment."""
        if os.sep in program:
            return shutil.which(str(self.folder / program))
        found = shutil.which(program, path=self.environment().get("PATH", os.defpath))
        if found is None:
            return None
        return str(self.folder / found)

    def _spelled_out(self) -> list[str]:
        """Returns the program's words, with a console script's interpreter before it."""
        program, *arguments = self.program_words
        file = self._find(program)
        if file and not is_python(program):
            interpreter = interpreter_of(Path(file))
            if interpreter and is_python(interpreter[0]):
                return [*interpreter, file, *arguments]
        return [program, *arguments]

    def _with_interpreter(self) -> Self:
        """Completes a command that names a script which cannot run by itself."""
        program = self.program_words[0]
        found = self._find(program)
        file = Path(found or self.folder / program)
        if not os.path.isfile(file) or (found and interpreter_of(file)):  # noqa: PTH113
            return self
        if file.suffix == ".py":
            return self._with_program([sys.executable, *self.program_words])
        if file.suffix == ".sh":
            return self._with_program([*(interpreter_of(file) or ["bash"]), *self.program_words])
        return self

    def _check(self) -> None:
        words = self._spelled_out()
        if Path(words[0]).name in _RUN_ELSEWHERE:
            raise UsageError(
                f"{words[0]} runs the script where it can be neither watched nor kept from your files. "
                f"Run bench-runner there: {words[0]} ... bench-runner ... -- python script.py"
            )
        self._check_program(words[0])
        for word in words:
            if re.search(r"(^|=)/dev/fd/([3-9]|\d\d+)$", word):
                raise UsageError(f"{word} can be read only once, and not by a watched script. Save it in a file.")
        position = _position_of_python(words)
        if position is None or not is_python(words[position]):
            return
        arguments = PythonArguments.read(words[position + 1 :])
        for flag in _ISOLATING_FLAGS:
            if flag in arguments.flags:
                raise UsageError(
                    f"Python's -{flag} keeps bench-runner out of the script. Leave it out of: "
                    f"{shlex.join(command_without_secrets(words))}"
                )
        if position > 0:  # Only the program before it knows in which folder it runs.
            return
        if "i" in arguments.flags or arguments.target in ([], ["-m"], ["-c"]):
            raise UsageError(f"{self} would wait for input, or runs no script. {_GIVE_COMMAND}")
        if arguments.target[0] not in ("-m", "-c", "-"):
            self._check_script(arguments.target[0])

    def _check_program(self, program: str) -> None:
        if self._find(program):
            return
        if os.path.isfile(self.folder / program):  # noqa: PTH113
            raise UsageError(f"{program} cannot run by itself. Put its interpreter before it, such as python or bash.")
        if program.startswith("-"):
            raise UsageError(f"{program} is not a program. bench-runner's options go before --. {_GIVE_COMMAND}")
        if len(program.split()) > 1 and self._find(program.split()[0]):
            raise UsageError(f"Give the command without quotes around it: -- {program}")
        if program.endswith((".py", ".sh")):
            self._check_script(program)
        hint = "Activate the environment that has it, or give its path"
        if is_python(program):
            hint += f", such as {sys.executable}"
        raise UsageError(f"Cannot find the program {program}. {hint}.")

    def _check_script(self, script: str) -> None:
        file = self.folder / script
        if os.path.exists(file):  # noqa: PTH110
            return
        neighbours = sorted(path.name for path in file.parent.glob("*") if path.suffix in (".py", ".sh"))
        raise UsageError(f"Cannot find the script {script} in {self.folder}. {nearest(file.name, neighbours)}".strip())


def _position_of_python(words: Sequence[str]) -> int | None:
    """Finds python or torchrun, also after a program that only starts it, such as `taskset` or `uv run`."""
    for position, word in enumerate(words):
        name = Path(word).name
        if is_python(name) or name == "torchrun":
            return position
        if name in _SHELLS or name.endswith(".sh"):
            break
    return None


def _target_through(target: Sequence[str], runner: str) -> list[str]:
    """Returns a Python's script or module and its arguments, with `runner` before what runs the model."""
    if not target or target[0] in ("-c", "-"):
        raise UsageError("An export's run.py runs a file or a module. Save your code in a file, and give that.")
    length = 1
    if target[0] == "-m":
        length = 2
    name = Path(target[length - 1]).name
    if name == "torch.distributed.launch" and not {"--use-env", "--use_env"} & set(target):
        raise UsageError("torch.distributed.launch leaves no place for an export's run.py. Use torchrun or --use-env.")
    if name in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        return [*target[:length], *torchrun_through(target[length:], runner)]
    if name in _OTHER_LAUNCHERS:
        for position, word in enumerate(target):
            if word.endswith(".py"):
                return [*target[:position], runner, *target[position:]]
        raise UsageError(f"{name} is given no .py file, before which an export's run.py could go.")
    return [runner, *target]
