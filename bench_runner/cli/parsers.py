"""Builds each command's argparse parser, and parses a command line with it."""

import argparse
import re
import shlex
import shutil

from bench_runner.cli.commands import COMMANDS, SWEEP, Command
from bench_runner.config.output_dir import output_dir_of, with_output_dir
from bench_runner.core.errors import UsageError, nearest

_NAMED_COMMANDS = [name for name in COMMANDS if name != SWEEP]
_SCRIPT_USAGE = "-- python script.py ARGS"
_STARTS_A_SCRIPT = re.compile(r"(.*/)?(python[\d.]*|torchrun|accelerate|uv)|.*\.py")

_MAIN_HELP = """\
for your own script, end profile, tune, fit or a sweep with -- and its command:
  profile -- python script.py           says where its time goes
  tune --out fast -- python script.py   makes its model faster

examples:
  bench-runner -m precision=fp32,amp_bf16 -- python script.py
  bench-runner model=htdemucs chunk_size=4s
  bench-runner -m model=resnet18,resnet50 batch_size=1,8 precision=fp32,amp_bf16
  bench-runner sweep=demo dry_run=true
  bench-runner model=custom model.target=net.py:build model.input='[batch,3,chunk,chunk]' chunk_size=64

main keys (--cfg job prints those that are set, and --hydra-help what Hydra adds):
  model       resnet18 resnet50 segnet waveunet htdemucs hdemucs demucs dora msst hf timm torchvision custom
  batch_size  a number
  chunk_size  131584 or 7.8s for audio; 224 or 512x1024 for images
  precision   fp32 fp32_strict tf32 amp_fp16 amp_bf16 fp16 bf16 int8 int8_dynamic int8_weights
  optimize    default channels_last jit compile compile_regional compile_reduce_overhead compile_max_autotune aot
              onnxruntime openvino tensorrt ctranslate2
  suite       default inference replay generate train track loader collate pipeline validate demucs regseg
  data        synthetic image_folder segmentation_folder zip hdf5 stems custom; then data.path, data.workers
  device      auto cpu cuda cuda:N
  launcher    local slurm; then launcher.partition, launcher.wait=false and others
  sweep       a preset of conf/sweep/, such as demo, batch or precision
  output_dir  the store, for every command (default: outputs)

exit codes: 0 every row is an answer, 1 some row failed, 2 the command is wrong and nothing ran,
            3 a gate or a check could not decide
"""


def script_usage(command: Command) -> str:
    if command.needs_script:
        return _SCRIPT_USAGE
    return f"[{_SCRIPT_USAGE}]" if command.takes_script else ""


def parser_for(name: str) -> argparse.ArgumentParser:
    """Returns the parser of one of `COMMANDS`. The manual's reference of commands is generated from these."""
    command = COMMANDS[name]
    usage = ["%(prog)s", command.usage, "[options]"]
    if name != SWEEP:
        usage.append("[output_dir=DIR]")
    usage.append(script_usage(command))
    parser = argparse.ArgumentParser(
        prog=f"bench-runner {name}".strip(),
        usage=" ".join(part for part in usage if part),
        description=command.summary,
        epilog=_epilog(name),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    if command.add_flags:
        command.add_flags(parser)
    return parser


def _epilog(name: str) -> str:
    if name == SWEEP:
        commands = "".join(f"  {other:<12} {COMMANDS[other].summary}\n" for other in _NAMED_COMMANDS)
        return f"commands (each has --help):\n{commands}\n{_MAIN_HELP}"
    examples = "".join(f"  bench-runner {name} {words}".rstrip() + "\n" for words in COMMANDS[name].examples)
    return f"examples:\n{examples}"


def parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    """Returns the command's name and its arguments.

    Besides the flags, these have `overrides`, `references`, the first `reference`, `output_dir`, `command_line`,
    and as `script` the words after `--`.
    """
    rest, script = _split_off_script(words)
    name = command_name(rest)
    if name != SWEEP:
        rest.remove(name)
    parser = parser_for(name)
    if script is None and COMMANDS[name].takes_script:
        _refuse_script_without_dashes(name, parser, rest)
    arguments = parser.parse_intermixed_args(rest)
    arguments.command_line = shlex.join(["bench-runner", *words])
    arguments.script = script
    arguments.overrides = [word for word in arguments.words if is_override(word)]
    arguments.references = [word for word in arguments.words if not is_override(word)]
    arguments.reference = next(iter(arguments.references), None)
    is_sweep = getattr(arguments, "multirun", True)
    arguments.output_dir = output_dir_of(arguments.overrides, is_sweep)
    if name != SWEEP:  # whose files may make it a sweep
        arguments.overrides = with_output_dir(arguments.overrides, is_sweep)
    _check_references(name, arguments.references)
    _check_overrides(name, arguments.overrides)
    _check_script(name, arguments)
    return name, arguments


def _split_off_script(words: list[str]) -> tuple[list[str], list[str] | None]:
    """Returns our words, and those after `--` if it is there."""
    if "--" not in words:
        return list(words), None
    index = words.index("--")
    return words[:index], words[index + 1 :]


def _refuse_script_without_dashes(name: str, parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Raises UsageError with the right command line, if the words hold a script's command."""
    for index, word in enumerate(words):
        if word.startswith("-") or is_override(word):
            continue
        is_program = name != SWEEP and shutil.which(word) is not None
        if not (is_program or _STARTS_A_SCRIPT.fullmatch(word) or COMMANDS[name].needs_script):
            continue
        # Only the words so far are parsed, since the script's own flags may have the names of ours.
        parsed, unknown = parser.parse_known_intermixed_args(words[: index + 1])
        before = words[:index]
        script = words[index:]
        if unknown == ["-m", word] or (unknown == ["-m"] and before[-1] == "-m"):
            script = ["python", before.pop(), *script]
        elif unknown or word not in parsed.words:  # It is a flag's value.
            continue
        elif word.endswith(".py"):
            script.insert(0, "python")
        corrected = shlex.join([*parser.prog.split(), *before, "--", *script])
        raise UsageError(f"Your own command goes after --, as in: {corrected}")


def _check_script(name: str, arguments: argparse.Namespace) -> None:
    command = COMMANDS[name]
    if arguments.script is not None:
        if not command.takes_script:
            raise UsageError(f"{name} runs no script. Only profile, tune, fit and a sweep take a command after --.")
    elif command.needs_script:
        raise UsageError(f"Give your own command after --, as in: bench-runner {name} -- python script.py")
    elif command.takes_script and arguments.seconds is not None:
        raise UsageError(f"--seconds says how long to record a script. End the command with {_SCRIPT_USAGE}")


def is_override(word: str) -> bool:
    return bool(re.match(r"[+~]*[\w./@-]+=|~", word))


def command_name(words: list[str]) -> str:
    """Returns the first word that is no override if that names a command, and else SWEEP."""
    first = next((word for word in words if not is_override(word)), SWEEP)
    return first if first in COMMANDS else SWEEP


def _check_references(name: str, references: list[str]) -> None:
    command = COMMANDS[name]
    if len(references) <= command.most_references:
        return
    surplus = references[command.most_references]
    if name != SWEEP:
        usage = command.usage or parser_for(name).format_usage().partition(name)[2].strip()
        raise UsageError(f"{surplus} is one word too many. Usage: bench-runner {name} {usage}")
    hint = nearest(surplus, _NAMED_COMMANDS, most_listed=0)
    raise UsageError(f"{surplus} is neither a command nor key=value (written without spaces). {hint}")


def _check_overrides(name: str, overrides: list[str]) -> None:
    if COMMANDS[name].takes_overrides:
        return
    for override in overrides:
        key = override.partition("=")[0]
        if key.lstrip("+") == "output_dir":
            continue
        message = f"{name} takes no {key}=..., only output_dir=DIR."
        if name in ("show", "report"):
            message += f" To filter, write --where {key}=..."
        raise UsageError(message)
