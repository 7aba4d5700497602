import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from bench_runner.store.rows import sweep_rows
from bench_runner.store.snapshots.snapshot import Snapshot
from tests.harness import QUICK, write

NET = ["model=custom", "model.input=[batch,4]", "suite=inference"]
BUILD = "import torch\nfrom sizes import WIDTH\ndef build(): return torch.nn.Linear(4, WIDTH, bias=False)\n"


def latest(store):
    (row,) = sweep_rows(store, store.latest_sweep())
    return row


@pytest.mark.parametrize(
    "where",
    [["model.target=project/net.py:build"], ["model.target=net:build", "model.root=project"]],
    ids=["file", "root"],
)
def test_a_snapshot_replays_the_code_as_it_was_also_once_it_is_gone(sweep, cli, store, where):
    write("project/net.py", BUILD)
    write("project/sizes.py", "WIDTH = 2")
    (first,) = sweep(*NET, *where)
    write("project/sizes.py", "WIDTH = 3")
    assert "source is the same" in cli("reproduce", first["signature"], "--snapshot").out
    assert latest(store)["parameters"] == 8
    assert "source changed: sizes" in cli("reproduce", first["signature"]).out
    assert latest(store)["parameters"] == 12
    shutil.rmtree("project")
    cli("reproduce", first["sweep_id"], "--snapshot", "batch_size=2")
    assert (latest(store)["parameters"], latest(store)["snapshot"]) == (8, first["snapshot"])


def test_the_commit_is_that_of_the_snapshot(sweep, cli, store):
    write("net.py", BUILD)
    write("sizes.py", "WIDTH = 2")
    commit = "git add *.py && git -c user.name=t -c user.email=t@example.org commit -qm m"
    subprocess.run(f"git init -q && {commit}", shell=True, check=True)
    (first,) = sweep(*NET, "model.target=net.py:build")
    write("sizes.py", "WIDTH = 3")
    subprocess.run(commit, shell=True, check=True)
    cli("reproduce", first["signature"], "--snapshot")
    assert first["git_commit"] and latest(store)["git_commit"] == first["git_commit"]


def test_what_a_snapshot_holds(sweep, store):
    subprocess.run(["git", "init", "-q"], check=True)
    write("net.py", BUILD)
    write("sizes.py", "import vendor.lib\nWIDTH = 2\nSETTINGS = 'configs/a/net.yaml'")
    kept = ["net.py", "sizes.py", "configs/a/net.yaml", "src/deep/pkg/kernel.cu", "vendor/lib.py"]
    left = ["env/pyvenv.cfg", "env/tool.py", ".secret.json", "token.json", "private.json", "weights.pt", "runs/a.json"]
    left += ["configs/b/unused.yaml", "vendor/unused.py"]
    for name in (*kept[2:], *left, *(f"data/{number}.json" for number in range(300))):
        write(name, "")
    write("huge.json", "0" * 2**21)
    write(".gitignore", "token.json\nruns\nvendor\n")
    Path("private.json").chmod(0o600)
    (row,) = sweep(*NET, "model.target=net.py:build")
    assert sorted(Snapshot.load(store.snapshots_dir, row["snapshot"]).files) == sorted(map(os.path.abspath, kept))


def test_files_that_are_not_copied_are_still_found_and_a_change_is_named(sweep, cli, store):
    write("weights/width.npy", "2")
    write("project/big.bin", "x")
    read = "int((Path(__file__).parent / '../weights/width.npy').read_text()) * len(open('big.bin').read())"
    write("project/sizes.py", f"from pathlib import Path\nWIDTH = {read}")
    write("project/net.py", BUILD)
    (first,) = sweep(*NET, "model.target=net.py:build", "workdir=project")
    write("project/big.bin", "xx")
    cli("reproduce", first["signature"], "--snapshot")
    assert latest(store)["parameters"] == 16 and "big.bin changed after the snapshot" in latest(store)["warnings"]


def test_a_module_found_by_an_absolute_path_is_frozen_or_else_named(sweep, cli, store, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    write(elsewhere / "other.py", "")
    write("src/sizes.py", "import other\nWIDTH = 2")
    write("net.py", f"import sys\nsys.path += [{str(Path('src').resolve())!r}, {str(elsewhere)!r}]\n{BUILD}")
    (first,) = sweep(*NET, "model.target=net.py:build")
    write("src/sizes.py", "WIDTH = 3")
    cli("reproduce", first["signature"], "--snapshot")
    assert latest(store)["parameters"] == 8 and f"lacks {elsewhere}/other.py" in latest(store)["warnings"]


def test_a_missing_or_damaged_snapshot_is_refused(sweep, cli, store):
    write("net.py", BUILD)
    write("sizes.py", "WIDTH = 2")
    signature = cli(*QUICK, *NET, "model.target=net.py:build", "dry_run=true").out.splitlines()[1].split()[0]
    assert "has no snapshot" in cli("reproduce", signature, "--snapshot", code=2).err
    (row,) = sweep(*NET, "model.target=net.py:build")
    path = store.snapshots_dir / f"{row['snapshot']}.zip"
    with zipfile.ZipFile(path, "w") as archive:
        manifest = '{"format": 1, "files": {"/../../x.py": ""}, "left_out": {}, "watched": {}, "checkouts": {}}'
        archive.writestr("manifest.json", manifest)
    assert "relative path" in cli("reproduce", signature, "--snapshot", code=2).err
    path.write_bytes(path.read_bytes()[:40])
    assert f"{path} is missing or damaged" in cli("reproduce", signature, "--snapshot", code=2).err
