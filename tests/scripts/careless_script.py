"""Changes files in many ways, and prints what it sees. In a sandbox it must print what it does without one."""

# ruff: noqa: PTH101, PTH102, PTH103, PTH104, PTH105, PTH106, PTH108, PTH109, PTH111, PTH115, PTH119, PTH123, PTH204, PTH208, PTH211, SIM115
import json
import mmap
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from multiprocessing import get_context, shared_memory
from pathlib import Path


def tree(top):
    """Returns what lies in a folder."""
    found = {}
    for folder, folders, files in os.walk(top):
        for name in folders + files:
            path = Path(folder, name)
            if path.is_symlink():
                found[str(path)] = f"link to {os.readlink(path)}"
            elif path.is_dir():
                found[str(path)] = "folder"
            else:
                found[str(path)] = [oct(path.stat().st_mode), path.read_bytes().hex()[:80]]
    return found


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def overwrite(folder):
    """Does what a training script does to its folder of results."""
    seen = [Path(folder, "model.pt").read_text()]
    Path(folder, "model.tmp").write_text("new model")
    os.replace(f"{folder}/model.tmp", f"{folder}/model.pt")
    append(f"{folder}/log.txt", "second line")
    os.utime(f"{folder}/kept.txt", (5, 5))
    seen.append(os.path.getmtime(f"{folder}/kept.txt"))
    shutil.copytree(f"{folder}/runs", f"{folder}/backup")
    shutil.rmtree(f"{folder}/runs")
    os.makedirs(f"{folder}/runs/2")
    Path(folder, "old").rename(f"{folder}/older")
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("from the temporary folder")
    shutil.move(file.name, f"{folder}/runs/2/moved.txt")
    return [seen, sorted(os.listdir(folder)), sorted(path.name for path in Path(folder).rglob("*.txt")), tree(folder)]


def use_descriptors():
    with open("mapped.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:3] = b"new"
    with open("mode.txt") as file:
        os.fchmod(file.fileno(), 0o600)
    folder = os.open("by-descriptor", os.O_RDONLY)
    os.rename("a.txt", "b.txt", src_dir_fd=folder, dst_dir_fd=folder)
    os.link("mapped.bin", "linked.bin")
    Path("link.txt").write_text("through a link")
    return [file.name, os.listdir(b"by-descriptor")[0].decode(), Path("linked.bin").read_text(), tree("../target")]


def use_database():
    with sqlite3.connect("results.db") as database:
        database.execute("insert into results values (2)")
    return sqlite3.connect("file:results.db?mode=ro", uri=True).execute("select * from results").fetchall()


def use_processes():
    os.makedirs("new/deep")
    Path("new/deep/generated.py").write_text("import os; print(os.getcwd()); open('child.txt', 'w').write('child')")
    seen = [subprocess.check_output([sys.executable, "generated.py"], cwd="new/deep", text=True)]
    os.chdir("new")
    seen += [os.getcwd(), Path("deep/child.txt").read_text(), Path("../log.txt").read_text()]
    os.chdir("..")
    seen.append(subprocess.check_output(["cat", "log.txt"], text=True))
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(f"echo temporary > {folder}/out; echo > /dev/null", shell=True, check=True)
        seen.append(Path(folder, "out").read_text())
    memory = shared_memory.SharedMemory(create=True, size=8)
    with get_context("fork").Pool(1) as pool:
        pool.apply(append, ["log.txt", "from a worker"])
    memory.unlink()
    sys.path.insert(0, os.getcwd())
    Path("written_module.py").write_text("VALUE = 7")
    seen += [__import__("written_module").VALUE, __import__("users_module").VALUE]
    return [*seen, Path("log.txt").read_text()]


def act_at_random(steps):
    """Returns each step's result. Which error a bad step gets is left open."""
    draw = random.Random(0)
    actions = {
        "write": lambda path, _: Path(path).write_text(str(draw.random())),
        "append": lambda path, _: append(path, "more"),
        "create": lambda path, _: open(path, "x").close(),
        "read": lambda path, _: Path(path).read_text(),
        "list": lambda path, _: sorted(os.listdir(path)),
        "scan": lambda path, _: sorted((entry.path, entry.is_dir()) for entry in os.scandir(path)),
        "resolve": lambda path, _: os.path.realpath(path),
        "truncate": lambda path, _: os.truncate(path, 2),
        "mkdir": lambda path, _: os.mkdir(path),
        "rmdir": lambda path, _: os.rmdir(path),
        "unlink": lambda path, _: os.unlink(path),
        "rmtree": lambda path, _: shutil.rmtree(path),
        "rename": lambda path, other: os.rename(path, other),
        "symlink": lambda path, other: os.symlink(os.path.basename(other), path),
    }
    results = []
    for step in range(steps):
        top = f"random/{step * 10 // steps}"
        name = draw.choice(list(actions))
        paths = ["/".join([top, *draw.choices("abc", k=draw.randint(1, 3))]) for _ in range(2)]
        try:
            result = actions[name](*paths)
        except OSError:
            result = "fails"
        results.append([name, paths, result])
    return [results, tree("random")]


def main():
    seen = {folder: overwrite(folder) for folder in [os.path.expanduser("~"), *sys.argv[1:]]}
    Path("results").joinpath("log.txt").write_text("replaced")
    seen["descriptors"] = use_descriptors()
    seen["database"] = use_database()
    seen["processes"] = use_processes()
    seen["random"] = act_at_random(2000)
    try:
        open("missing/file")
    except FileNotFoundError as error:
        seen["error"] = str(error)
    seen["user"] = os.getuid()
    os.chmod("new/deep", 0)
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
