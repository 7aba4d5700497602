"""`--hydra-help`: what Hydra's users can type here."""

import textwrap
from argparse import Namespace

from bench_runner.cli.completion.scripts import INSTALL_LINES
from bench_runner.cli.composing import composer_of
from bench_runner.config.compose.hydra_section import HYDRA_KEYS

_HELP = """\
bench-runner composes its config with Hydra (https://hydra.cc). --help has its own commands and keys.

flags:
  --multirun, -m            sweep over the listed values
  --config-path, -cp DIR    the folder of your primary config; what that leaves out keeps its shipped default
  --config-name, -cn NAME   the primary config (default: config)
  --config-dir, -cd DIR     a further folder of groups
  --cfg, -c job|hydra|all   print the config and run nothing; --package, -p KEY prints a part
  --info, -i [TOPIC]        how the config was composed
  --shell-completion, -sc   install or uninstall tab completion

overrides:
  key=value  +key=value  ++key=value  ~key  group=option  +group=option  'group=[a,b]'
  -m key=a,b  'key=range(1,5)'  'group=glob(*)'
  -m +width=4,8 'model.width=${{width}}'   a helper key: in no signature, and a column if it is swept

interpolations:
  ${{key}}  ${{oc.env:NAME}}  ${{now:%Y-%m-%d}}  ${{hydra:runtime.cwd}}  ${{hydra:runtime.choices.GROUP}}

Hydra's keys (others are refused, since bench-runner schedules the jobs and keeps the results):
{keys}

groups:
{groups}

tab completion:
{completion}"""


def run(arguments: Namespace) -> int:
    composer = composer_of(arguments)
    options = {group: " ".join(composer.options(group)) for group in composer.groups()}
    groups = {group: listed for group, listed in options.items() if listed}
    print(_HELP.format(keys=_in_columns(HYDRA_KEYS), groups=_in_columns(groups), completion=_in_columns(INSTALL_LINES)))
    return 0


def _in_columns(texts: dict[str, str]) -> str:
    width = max(map(len, texts))
    lines = []
    for name, text in texts.items():
        label = f"  {name:<{width}}  "
        lines.append(textwrap.fill(text, 120, initial_indent=label, subsequent_indent=" " * len(label)))
    return "\n".join(lines)
