"""The `sample-data` command."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from bench_runner.core import extras
from bench_runner.core.atomic import CannotWrite
from bench_runner.core.errors import UsageError, nearest
from bench_runner.data.sample_data import FORMATS, Format


def run(arguments: Namespace) -> int:
    """Writes the sample data sets, and prints a command that measures each."""
    folder = Path(arguments.reference or "sample-data").expanduser()
    for source in arguments.formats:
        if source not in FORMATS:
            raise UsageError(f"There is no format {source}. {nearest(source, FORMATS)}")
        for module in FORMATS[source].needs:
            extras.require(module, source)
    for source in arguments.formats or FORMATS:
        sample = FORMATS[source]
        missing = [module for module in sample.needs if not extras.is_installed(module)]
        if missing:
            print(f"{source} is left out. It needs: {extras.install_command(missing[0])}", file=sys.stderr)
            continue
        path = folder / sample.name
        _write_unless_there(sample, path)
        override = f"data.target={path}:Patches" if source == "custom" else f"data.path={path}"
        print(f"bench-runner {sample.model} batch_size=8 suite=pipeline data={source} {shlex.quote(override)}")
    return 0


def _write_unless_there(sample: Format, path: Path) -> None:
    if path.exists():
        print(f"{path} exists, and is left as it is.", file=sys.stderr)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sample.write(path)
    except OSError as error:
        raise CannotWrite(path, error) from None
