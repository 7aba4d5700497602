"""The `sample-data` command."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from bench_runner.core import extras
from bench_runner.core.atomic import CannotWrite
from bench_runner.core.errors import UsageError, nearest
from bench_runner.data.sample_data import FORMATS


def run(arguments: Namespace) -> int:
    folder = Path(arguments.reference or "sample-data").expanduser()
    for source in arguments.formats:
        if source not in FORMATS:
            raise UsageError(f"There is no format {source}. {nearest(source, FORMATS)}")
        for module in FORMATS[source][1]:
            extras.require(module, source)
    for source in arguments.formats or FORMATS:
        name, needs, write, model = FORMATS[source]
        path = folder / name
        if missing := [module for module in needs if not extras.is_installed(module)]:
            print(f"{source} is left out. It needs: {extras.install_command(missing[0])}", file=sys.stderr)
            continue
        if path.exists():
            print(f"{path} exists, and is left as it is.", file=sys.stderr)
        else:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                write(path)
            except OSError as error:
                raise CannotWrite(path, error) from None
        where = shlex.quote(f"data.target={path}:Patches" if source == "custom" else f"data.path={path}")
        print(f"bench-runner {model} batch_size=8 suite=pipeline data={source} {where}")
    return 0
