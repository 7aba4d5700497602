"""A sender's project and a colleague's empty folder, and reading or rewriting a bundle."""

import io
import json
import os
import shutil
import zipfile
from contextlib import chdir, contextmanager
from pathlib import Path

import pandas

SECRET = "hf_0123456789abcdefghijKLMN"
CUSTOM = ["model=custom", "model.target=net.py:build", "model.input=[batch,4]", "suite=inference"]
LINEAR = "import torch\ndef build(**options):\n    return torch.nn.Linear(4, 2)\n"


@contextmanager
def inside(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        yield Path.cwd()


def spoil(folder):
    """Leaves every file where it is, and makes it useless."""
    for file in Path(folder).rglob("*"):
        if file.is_file():
            file.write_text("raise SystemExit('a file of the sender was used')\n")


def delete(folder):
    shutil.rmtree(folder)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def manifest_of(path):
    return json.loads(members(path)["bundle.json"])


def file_names(path):
    return {Path(name).name for name in members(path)}


def all_text(path):
    """All that someone could read in a bundle: names, contents, and the cells of its tables."""
    parts = []
    for name, content in members(path).items():
        if name.endswith(".parquet"):
            content = pandas.read_parquet(io.BytesIO(content)).to_csv().encode()
        parts += [name, os.fsdecode(content)]
    return "\n".join(parts)


def write_zip(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents:
            archive.writestr(name, content)
