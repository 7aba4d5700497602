"""Runs your unedited script with this export applied.

    python run.py script.py ARGS
    python run.py -m package ARGS
    python run.py COMMAND ARGS        such as demucs or torchrun

The script takes this process's place. startup/sitecustomize.py then applies the export in each Python that it starts.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
NO_GAIN = "no-gain.txt"  # While this file lies here, the script runs without the export.
_SWITCHES = "bBdEiIOPqRsSuvx"  # Python's options that take no value


def fail(message: str) -> NoReturn:
    print(f"run.py: {message}", file=sys.stderr)
    sys.exit(2)


def export_folders() -> list[Path]:
    folders = sorted(file.parent for file in HERE.glob("modules/*/model.py")) or [HERE]
    if not (folders[0] / "startup" / "sitecustomize.py").is_file():
        fail(f"{folders[0] / 'startup'} is missing. Copy the export's whole folder.")
    if os.pathsep in str(HERE):
        fail(f"PYTHONPATH cannot hold {HERE}, which has a '{os.pathsep}' in it. Rename the folder.")
    return folders


def program_named(word: str) -> str | None:
    """Returns the program that a shell would run for this word, or None if the word is for Python."""
    if word.startswith("-") or word.endswith((".py", ".pyc", ".pyz")):
        return None
    if Path(word).is_file():
        if not os.access(word, os.X_OK):
            return None
        with Path(word).open("rb") as file:
            start = file.read(256)
        if start.startswith(b"#!") or b"\0" in start:
            return word
        return None
    # This Python's own scripts come first, since its environment need not be activated.
    return shutil.which(word, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def python_command(words: list[str], environment: dict[str, str]) -> list[str]:
    """Returns Python's command line. -E and -I would hide PYTHONPATH, so the environment is cleaned in their stead."""
    options = []
    while words and (option := re.fullmatch(rf"-([{_SWITCHES}]+|[{_SWITCHES}]*[WX].*)", words[0])):
        switches = re.split("[WX]", option[1])[0]
        valued = option[1].removeprefix(switches)
        if "S" in switches:
            fail("With -S, Python skips the step in which the export is applied. Leave it out.")
        if "E" in switches or "I" in switches:
            for name in [name for name in environment if name.startswith("PYTHON")]:
                del environment[name]
        options += [f"-{switch}" for switch in switches.replace("E", "").replace("I", "sP")]
        words = words[1:]
        if valued in ("W", "X") and words:
            valued += words.pop(0)
        if valued:
            options.append(f"-{valued}")
    return [sys.executable, *options, *words]


def options_of_this_python() -> list[str]:
    """Returns the options that stand before run.py, such as -u. There are none if another program runs this file."""
    before = sys.orig_argv[1 : -len(sys.argv)]
    if any(re.match(rf"-[{_SWITCHES}]*[cm]", word) for word in before):
        return []
    return before


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["--"]:
        words = words[1:]
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if not words:
        fail("Give your script and its arguments, such as: python run.py script.py")
    folders = export_folders()
    environment = dict(os.environ)
    program = program_named(words[0])
    if program:
        command = [program, *words[1:]]
    elif words[0].startswith("-") or Path(words[0]).exists():
        command = python_command([*options_of_this_python(), *words], environment)
    else:
        fail(f"There is no file or command {words[0]!r}. Give what follows `python` in your usual command.")

    if (HERE / NO_GAIN).exists():
        print(f"run.py: The script runs as it is, since nothing was faster. See {NO_GAIN}.", file=sys.stderr)
    else:
        paths = [str(folders[0] / "startup"), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        environment["EXPORT_RUN_FOLDERS"] = os.pathsep.join(map(str, folders))
        environment.pop("EXPORT_RUN_COUNTS", None)
    try:
        if os.name == "nt":  # where exec returns to the shell at once
            sys.exit(subprocess.call(command, env=environment))
        os.execve(command[0], command, environment)
    except OSError as error:
        fail(f"{command[0]} cannot be run: {error.strerror}.")


if __name__ == "__main__":
    main()
