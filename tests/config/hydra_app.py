"""A real Hydra application. It runs each command line of a JSON file, and prints the configs of each one's jobs."""

import json
import sys
from pathlib import Path

import hydra
from omegaconf import OmegaConf

_jobs = []


@hydra.main(config_path=None, config_name="config", version_base="1.3")
def app(config):
    _jobs.append(OmegaConf.to_container(config, resolve=True))


if __name__ == "__main__":
    lines_file, answer_file = map(Path, sys.argv[1:])
    jobs_by_name = {}
    for name, words in json.loads(lines_file.read_text()).items():
        sys.argv[1:] = words
        print(name, file=sys.stderr)  # An error of Hydra's ends the program.
        app()
        jobs_by_name[name] = list(_jobs)
        _jobs.clear()
    answer_file.write_text(json.dumps(jobs_by_name))
