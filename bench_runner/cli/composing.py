"""The `Composer` of the commands that take Hydra's flags for finding config."""

from argparse import Namespace

from bench_runner.config.compose.composer import Composer


def composer_of(arguments: Namespace) -> Composer:
    return Composer(arguments.config_dir, arguments.config_name, arguments.config_path)
