import json
import os
import shlex
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench_runner.core.errors import UsageError
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.sandbox import answering, mount_table, overlays, redirects
from bench_runner.scripts.sandbox.landlock import landlock_version
from bench_runner.scripts.sandbox.sandbox import KIND_VARIABLE, Sandbox, describe_sandbox, try_sandbox
from bench_runner.scripts.sandbox.scratch import remove_folder
from tests.scripts.sandboxed import ROOT, run_sandboxed

HERE = Path(__file__).parent
SYSTEM_PYTHON = "/usr/bin/python3"
USER = 54321
LAB = 54322  # a further group of that user
AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={USER}", f"--groups={LAB}"]
RESULTS = ["model.pt", "log.txt", "kept.txt", "runs/1/loss.txt", "old/deep/notes.txt"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tries Linux's mounts")


def make_files(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"the user's {name}")


def snapshot(*folders):
    found = {}
    for path in [*folders, *(path for folder in folders for path in folder.rglob("*"))]:
        status = path.lstat()
        found[path] = (status.st_mode, status.st_mtime_ns, status.st_nlink, path.is_file() and path.read_bytes())
    return found


def need_overlays():
    why_not = try_sandbox(ScriptCommand(("true",), Path.cwd())).why_no_overlay
    if why_not and "allows no private mounts" in why_not:
        pytest.skip(why_not)
    assert why_not is None


@pytest.fixture(params=["overlay", "redirect"])
def kind(request, monkeypatch):
    """Gives the test one kind of sandbox. The redirects run without Landlock, which would hide what they miss."""
    if request.param == "overlay":
        need_overlays()
    else:
        monkeypatch.setenv(KIND_VARIABLE, "redirect")
        monkeypatch.setattr(redirects, "landlock_version", lambda: 0)
    return request.param


@pytest.fixture
def disk(monkeypatch):
    """A user's files: a project, a home, and results elsewhere. Other users can reach them."""
    top = Path(tempfile.mkdtemp(suffix=" a,b:c\\é")).resolve()
    memory = Path(tempfile.mkdtemp(dir="/dev/shm"))
    project = top / "project"
    for folder in (project / "results", top / "home", top / "elsewhere", top / "target/results", memory):
        make_files(folder, RESULTS)
    make_files(project, ["log.txt", "mapped.bin", "mode.txt", "by-descriptor/a.txt", "../target/file.txt"])
    for index in range(10):
        make_files(project / f"random/{index}", ["a/a/a", "a/a/b", "a/b", "b/a", "b/c/c"])
        (project / f"random/{index}/c").symlink_to("a")
    (project / "users_module.py").write_text("VALUE = 3")
    (project / "link.txt").symlink_to("../target/file.txt")
    (project / "linked").symlink_to(top / "target/results")
    shutil.copy(HERE / "careless_script.py", project)
    with closing(sqlite3.connect(project / "results.db")) as database:
        database.executescript("create table results (value); insert into results values (1)")
    top.chmod(0o755)
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(top / "home"))
    arguments = ["careless_script.py", "results", "linked", str(top / "elsewhere"), str(memory)]
    yield SimpleNamespace(top=top, project=project, folders=[top, memory], arguments=arguments)
    remove_folder(top)
    remove_folder(memory)


@pytest.fixture
def user(disk):
    """Gives the files to a user without privileges, who runs the system's Python."""
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("needs root, to become another user")
    trial = [*AS_USER, "unshare", "-Urm", SYSTEM_PYTHON, "-c", f"import tomllib; open({str(__file__)!r})"]
    if subprocess.run(trial).returncode:
        pytest.skip("another user has no user namespace or no Python 3.11, or cannot read the tests")
    subprocess.run(["chown", "-hR", f"{USER}:{USER}", *disk.folders], check=True)


def run_after(mounts, words, prefix=()):
    """Runs the words in a sandbox, within a namespace that has these further mounts."""
    driver = shlex.join([*prefix, SYSTEM_PYTHON, "-B", str(HERE / "sandboxed.py"), *words])
    shell = ["unshare", "-m", "sh", "-ec", "\n".join([*mounts, driver])]
    printed = subprocess.check_output(shell, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return SimpleNamespace(**json.loads(printed))


def assert_as_without_sandbox(run, plain_words):
    assert run.code == 0, run.stderr
    expected = json.loads(subprocess.check_output(plain_words))
    seen = json.loads(run.stdout)
    for step, expected_step in zip(seen["random"][0], expected["random"][0], strict=True):
        assert step == expected_step
    assert seen == expected
    assert sum(result != "fails" for _, _, result in expected["random"][0]) > 300


def test_a_script_works_as_ever_and_changes_nothing(kind, disk):
    before = snapshot(*disk.folders)
    run = run_sandboxed(sys.executable, *disk.arguments)
    assert snapshot(*disk.folders) == before
    assert_as_without_sandbox(run, [sys.executable, *disk.arguments])
    assert snapshot(*disk.folders) != before
    assert run.written[f"{disk.folders[1]}/model.pt"] == "new model"
    assert run.written[f"{disk.top}/target/file.txt"] == "through a link"
    assert run.written[f"{disk.project}/new/deep/child.txt"] == "child"
    assert not [path for path in run.written if path.endswith((".pyc", "model.tmp", "mode.txt"))]


@pytest.mark.parametrize("case", ["plain", "shared with a group", "mounts in the project", "redirect"])
def test_so_it_does_without_privileges(case, disk, user, monkeypatch, request):
    mounts = []
    if case == "shared with a group":
        subprocess.run(["chgrp", "-hR", str(LAB), *disk.folders], check=True)
    if case == "mounts in the project":
        (disk.project / "data").mkdir()
        mounts = ["mount -t tmpfs data data", "mount --bind ../elsewhere ../elsewhere", "mount --bind log.txt log.txt"]
        # A crowded /tmp with a mount beneath it cannot be overlaid.
        temporary = tempfile.TemporaryDirectory(dir="/var/tmp")
        request.addfinalizer(temporary.cleanup)
        os.chown(temporary.name, USER, USER)
        monkeypatch.setenv("TMPDIR", temporary.name)
    if case == "redirect":
        monkeypatch.setenv(KIND_VARIABLE, "redirect")
    before = snapshot(*disk.folders)
    run = run_after(mounts, [SYSTEM_PYTHON, *disk.arguments], prefix=AS_USER)
    assert snapshot(*disk.folders) == before
    assert (run.why_no_overlay is None) == (case != "redirect")
    assert_as_without_sandbox(run, [*AS_USER, SYSTEM_PYTHON, *disk.arguments])
    assert f"{disk.project}/users_module.py" not in run.written


def test_a_groups_large_checkpoint_is_redirected_since_no_overlay_could_change_it(disk, user):
    os.truncate("results/model.pt", 2**27)
    os.chown("results/model.pt", USER, LAB)
    run = run_after([], [SYSTEM_PYTHON, "-c", "open('results/model.pt', 'w').write('new')"], prefix=AS_USER)
    assert "model.pt" in run.why_no_overlay
    assert run.written == {f"{disk.project}/results/model.pt": "new"}
    assert Path("results/model.pt").stat().st_size == 2**27


def test_root_overlays_other_mounts_and_single_files_also_if_its_temporary_folder_is_an_overlay(disk, user):
    need_overlays()
    make_files(disk.top, ["lower/file", "upper/file", "work/file", "merged/file", "locked/file"])
    mounts = [
        "mount --bind ../elsewhere ../elsewhere",
        "mount --bind ../target/file.txt log.txt",
        "mount --bind -o ro ../locked ../locked",
        "mount -t tmpfs layers ../upper; mkdir ../upper/upper ../upper/work",
        "mount -t overlay overlay -o lowerdir=../lower,upperdir=../upper/upper,workdir=../upper/work ../merged",
    ]
    script = "for file in log.txt ../elsewhere/log.txt ../merged/file; do echo ' more' >> $file; cat $file; done"
    before = snapshot(*disk.folders)
    run = run_after(mounts, ["sh", "-c", f"{script}; rm ../locked/file"], prefix=["env", "TMPDIR=../merged"])
    assert snapshot(*disk.folders) == before
    expected = [f"the user's {name} more" for name in ("../target/file.txt", "log.txt", "lower/file")]
    assert run.stdout.splitlines() == expected
    assert "Read-only" in run.stderr


NATIVE_WRITERS = """
import h5py, numpy, pandas, safetensors.torch, soundfile, torch
values = torch.arange(4.0) / 8
torch.save(values, "model.pt")
torch.save(values, "modèle.pt")
safetensors.torch.save_file({"values": values}, filename="model.safetensors")
soundfile.write("song.wav", values.numpy(), 8000, "FLOAT")
with h5py.File("data.h5", "w") as file:
    file["first"] = [0]
with h5py.File("data.h5", mode="a") as file:
    file["values"] = values.numpy()
values.numpy().tofile("raw.bin")
numpy.memmap("mapped.bin", "float32", "w+", shape=4)[:] = values.numpy()
pandas.DataFrame({"values": values.numpy()}).to_parquet("table.parquet")
torch.jit.trace(torch.nn.Identity(), values).save("traced.pt")
for read in [
    torch.load("model.pt"),
    torch.load("modèle.pt"),
    torch.load("model.pt", mmap=True),
    safetensors.torch.load_file("model.safetensors")["values"],
    soundfile.read("song.wav")[0],
    h5py.File("data.h5")["values"][:],
    numpy.fromfile("raw.bin", "float32"),
    numpy.memmap("mapped.bin", "float32", "r"),
    pandas.read_parquet("table.parquet")["values"],
    torch.jit.load("traced.pt")(values),
    next(iter(torch.utils.data.DataLoader(values, batch_size=4, num_workers=1))),
]:
    assert read.tolist() == values.tolist()
"""


def test_native_libraries_read_back_what_they_wrote(kind, tmp_path):
    for module in ("h5py", "safetensors", "soundfile"):
        pytest.importorskip(module)
    names = ["model.pt", "model.safetensors", "song.wav", "data.h5", "raw.bin", "mapped.bin"]
    names += ["traced.pt", "table.parquet", "modèle.pt"]
    make_files(tmp_path, names)
    before = snapshot(tmp_path)
    run = run_sandboxed(sys.executable, "-c", NATIVE_WRITERS)
    assert run.code == 0, run.stderr
    assert snapshot(tmp_path) == before
    assert set(run.written) == {str(tmp_path / name) for name in names}


def test_an_overlay_takes_a_shells_writes_and_lets_no_mount_out(tmp_path):
    need_overlays()
    make_files(tmp_path, RESULTS)
    before = snapshot(tmp_path)
    mounts = mount_table.read_mounts()
    run = run_sandboxed("sh", "-ec", "echo new > model.pt; rm -r runs; mv old older; chmod 0 log.txt; cat model.pt; ls")
    assert run.stdout.split() == ["new", "kept.txt", "log.txt", "model.pt", "older"]
    assert snapshot(tmp_path) == before
    assert mount_table.read_mounts() == mounts


@pytest.mark.skipif(landlock_version() < 3, reason="needs Landlock")
def test_without_namespaces_a_shells_writes_are_refused_and_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(overlays, "launcher_words", lambda *_: ["false"])
    make_files(tmp_path, RESULTS)
    before = snapshot(tmp_path)
    run = run_sandboxed("sh", "-c", "echo new > model.pt; echo > new.txt; rm -r runs; mv old older")
    assert run.code and run.why_no_overlay in run.hint
    assert snapshot(tmp_path) == before


def test_an_encoder_that_the_script_starts_writes_its_output(kind, tmp_path):
    make_files(tmp_path, ["song.mp3"])
    Path("ffmpeg").write_text('#!/bin/sh\ncat "$2" > "$3"')
    Path("ffmpeg").chmod(0o755)
    before = snapshot(tmp_path)
    script = (
        "import subprocess; open('a.wav', 'w').write('new'); subprocess.run(['./ffmpeg', '-i', 'a.wav', 'song.mp3'])"
    )
    assert run_sandboxed(sys.executable, "-c", script).written[str(tmp_path / "song.mp3")] == "new"
    assert snapshot(tmp_path) == before


def test_writable_folders_are_real_and_sockets_answer(kind, disk):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(disk.top / "socket"))
        server.listen()
        script = """
import os, socket
socket.socket(socket.AF_UNIX).connect("../socket")
os.replace("log.txt", "results/log.txt")
open("results/new.txt", "w").write(open("/proc/self/comm").read())
"""
        run = run_sandboxed(sys.executable, "-c", script, writable=[disk.project / "results"])
    assert run.code == 0, run.stderr
    assert Path("results/new.txt").read_text().startswith("python")
    assert Path("results/log.txt").read_text() == Path("log.txt").read_text()


DOWNLOAD = """
import os, pathlib, shutil
hub = pathlib.Path(os.environ["HF_HUB_CACHE"])
shutil.rmtree(hub / "models--old")
for name in ["blobs/" + "a" * 40, "blobs/b.incomplete", "refs/main", "snapshots/1/saved.bin", "../notes.txt"]:
    (hub / "models--new" / name).parent.mkdir(parents=True, exist_ok=True)
    (hub / "models--new" / name).write_text("downloaded")
(hub / "models--new/snapshots/1/model.bin").symlink_to("../../blobs/" + "a" * 40)
(hub / "models--old/refs").mkdir(parents=True)
(hub / "models--old/refs/main").write_text("changed")
pathlib.Path("~/.history").expanduser().touch()
pathlib.Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "ab").mkdir(parents=True)
"""


def test_caches_only_gain_finished_downloads_and_compiled_code(kind, disk, monkeypatch):
    hub = disk.top / "hub"
    make_files(hub, ["models--old/refs/main"])
    make_files(disk.top, ["inductor/fxgraph/graph"])
    monkeypatch.setenv("HF_HUB_CACHE", str(hub))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(disk.top / "inductor"))
    run = run_sandboxed(sys.executable, "-c", DOWNLOAD)
    assert (run.code, run.written) == (0, {}), run.stderr
    assert {str(path.relative_to(hub)): path.read_text() for path in hub.rglob("*") if path.is_file()} == {
        "models--old/refs/main": "the user's models--old/refs/main",
        "models--new/blobs/" + "a" * 40: "downloaded",
        "models--new/refs/main": "downloaded",
        "models--new/snapshots/1/model.bin": "downloaded",
    }
    assert (disk.top / "inductor/ab").is_dir()


@pytest.mark.parametrize(("hub", "inductor"), [(".", "."), ("hub", "../elsewhere")])
def test_a_cache_among_the_users_files_is_held_back(kind, disk, monkeypatch, hub, inductor):
    make_files(hub, ["models--old/refs/main"])
    monkeypatch.setenv("HF_HUB_CACHE", hub)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", inductor)
    before = snapshot(disk.top)
    run = run_sandboxed(sys.executable, "-c", DOWNLOAD)
    assert run.code == 0, run.stderr
    assert snapshot(disk.top) == before


def test_a_disk_that_fills_is_noticed(tmp_path, monkeypatch):
    with closing(Sandbox(tmp_path / "sandbox", ScriptCommand(("true",), tmp_path), writable=[])) as sandbox:
        assert sandbox.why_too_full() is None
        usage = shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=usage.free // 20))
        assert "TMPDIR" in sandbox.why_too_full()


def test_the_description_admits_what_is_not_held_back(tmp_path, monkeypatch):
    monkeypatch.setenv(KIND_VARIABLE, "redirect")
    monkeypatch.setattr(redirects, "landlock_version", lambda: 0)
    assert "cannot hold back" in describe_sandbox(ScriptCommand(("true",), tmp_path))
    monkeypatch.setenv(KIND_VARIABLE, "off")
    with pytest.raises(UsageError, match=KIND_VARIABLE):
        describe_sandbox(ScriptCommand(("true",), tmp_path))


@pytest.mark.quick
def test_a_mount_that_hangs_is_not_waited_for(monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(os, "statvfs", lambda _: answer.wait())
    monkeypatch.setattr(answering, "_LIMIT_S", 0.01)
    mounts = [mount_table.Mount(Path("/", name), name, is_writable=True) for name in ("nfs4", "autofs", "ext4")]
    assert mount_table.hanging_mounts(mounts) == {Path("/nfs4")}
    answer.set()
