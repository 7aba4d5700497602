"""Installs into a folder the requirements that this Python lacks, and leaves its torch alone.

usage: [EXTRAS='NAME ...'] install_missing.py FOLDER [WHEELS]
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path


def is_missing(requirement):
    try:
        metadata.version(re.match(r"[\w-]+", requirement)[0])
    except metadata.PackageNotFoundError:
        return True
    return False


folder, *wheels = sys.argv[1:]
sys.path.append(folder)
project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [one for name in os.environ.get("EXTRAS", "").split() for one in project["optional-dependencies"][name]]
if missing := list(filter(is_missing, (*project["dependencies"], *extras, "pytest"))):
    offline = ["--no-index", "--find-links", *wheels] if wheels else []
    # --target would fetch every dependency again, so ask pip which of them this Python lacks.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    report = subprocess.check_output([*pip, "--dry-run", "--break-system-packages", "--report", "-", *missing])
    pinned = [f"{item['metadata']['name']}=={item['metadata']['version']}" for item in json.loads(report)["install"]]
    subprocess.check_call([*pip, "--no-deps", "--upgrade", "--target", folder, *pinned])
