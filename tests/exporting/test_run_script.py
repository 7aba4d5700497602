"""`python fast/run.py script.py` gives the script its own world, and its model the export's program."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch

from bench_runner.exporting.combined import exports_in, write_combined
from tests.exporting.launching import our_lines, python
from tests.exporting.written import written
from tests.harness import ROOT, exported, write

WORLD = """
import json, os, pickle, sys
import model, run
class Thing: pass
print(json.dumps({
    "argv": sys.argv, "path": sys.path, "name": __name__, "file": __file__, "spec": __spec__ and __spec__.name,
    "modules": sorted(set(sys.modules) - {"atexit", "__future__"}), "mine": [model.MINE, run.MINE],
    "pickled": type(pickle.loads(pickle.dumps(Thing()))).__module__, "input": sys.stdin.read(),
    "site": getattr(sys, "users_site", None), "flags": [sys.flags.optimize, sys.flags.safe_path, sys.warnoptions],
}))
sys.exit(7)
"""
USES_THE_MODEL = """
import copy, gc, json, multiprocessing, os, random, sys, threading, warnings
warnings.simplefilter("error")
warnings.filterwarnings("ignore", category=DeprecationWarning)
import numpy, torch
from model import Scorer

X = torch.ones(2, 16)

@torch.no_grad()
def is_fast(net, call=None):
    error = ((call or net)(X).scores - Scorer.forward(net, X).scores).abs().max().item()
    assert error < 0.05
    return error > 0

class Holder(torch.nn.Module):
    def forward(self, x):
        return self.inner(x)

class Subclass(Scorer):
    def forward(self, x, scale=1.0):
        return super().forward(x, scale)

def in_child(net):
    assert is_fast(net or Scorer().eval())

def draws():
    return repr((random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()))

if __name__ == "__main__":
    os.chdir("/")
    found = {}
    net = Scorer().eval()
    before = draws()
    results = []
    threads = [threading.Thread(target=lambda: results.append(is_fast(net))) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    found["threads"] = results == [True] * 3
    found["random state"] = draws() == before

    second = copy.deepcopy(net)
    found["copy"] = is_fast(second)
    held = Scorer().eval()
    forward = held.forward
    found["held forward"] = is_fast(held, forward) and is_fast(held, forward) and is_fast(held, held.forward)

    net._compiled_call_impl = lambda x: Scorer.forward(net, x)  # as `net.compile()` leaves it
    found["compiled"] = is_fast(net)
    net._compiled_call_impl = None
    sub = Subclass().eval()
    found["super"] = not is_fast(sub, super(Subclass, sub).forward) and is_fast(sub)
    holder = Holder().eval()
    for name in ("within", "swapped"):
        holder.inner = Scorer().eval()
        found[name] = is_fast(holder.inner, holder)

    other = Scorer().eval()
    torch.nn.init.zeros_(other.head.bias)
    found["other weights"] = not is_fast(other) and not is_fast(other)
    other.load_state_dict(net.state_dict())
    found["loaded later"] = is_fast(other)
    torch.nn.init.zeros_(second.head.bias)
    found["changed later"] = not is_fast(second)

    for method, given in (("fork", net), ("spawn", None)):
        child = multiprocessing.get_context(method).Process(target=in_child, args=[given])
        child.start()
        child.join()
        found[method] = child.exitcode == 0
    del second, held, forward, holder, other
    gc.collect()
    (usage,) = sys._export_run.summary().values()
    print(json.dumps([found, usage]))
    net(torch.ones(2, 3))
"""


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    """Its program computes in bf16, so a result shows which code gave it."""
    folder = tmp_path_factory.mktemp("fast")
    written(folder, *exported("Scorer"), "batch_size=2", "precision=amp_bf16")
    return folder


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], ["app/script.py", "-m", "a b", "--help"]),
        (["-O", "-W", "error"], ["-m", "script", "x"]),
        ([], ["-Es", "app/script.py"]),
    ],
)
def test_the_script_sees_what_it_does_under_plain_python(fast, options, words):
    write("app/script.py", WORLD)
    for name in ("model", "run"):
        write(f"app/{name}.py", f"MINE = {name!r}")
    write("site/sitecustomize.py", "import sys; sys.users_site = True")
    path = os.pathsep.join(str(Path(name).absolute()) for name in ("site", "app"))
    plain = python(*options, *words, PYTHONPATH=path)
    done = python(*options, fast / "run.py", *words, PYTHONPATH=path)
    assert done.returncode == plain.returncode == 7
    worlds = [json.loads(run.stdout) for run in (done, plain)]
    for world in worlds:
        world["modules"] = set(world["modules"]) - {"sitecustomize"}
    assert worlds[0] == worlds[1]
    assert done.stderr.splitlines() == our_lines(done) and "never used" in done.stderr


def test_an_export_without_a_gain_is_not_loaded(fast, tmp_path):
    folder = shutil.copytree(fast, tmp_path / "no_gain")
    (folder / "no-gain.txt").touch()
    code = "import os, sys; print(sys.argv[1:], hasattr(sys, '_export_run'), 'PYTHONPATH' in os.environ)"
    assert python(folder / "run.py", "-c", code, "x").stdout == "['x'] False False\n"


def test_a_console_script_a_traceback_and_a_signal(fast):
    tool = write("bin/tool", f"#!{sys.executable}\nimport sys\nprint(sys.argv[1:])\n1 / 0\n").absolute()
    tool.chmod(0o755)
    Path("tool").mkdir()  # as a clone's package is named
    plain = python(tool, "x")
    for name in ("tool", tool):
        done = python(fast / "run.py", name, "x", PATH=str(tool.parent))
        assert (done.returncode, done.stdout) == (1, plain.stdout) and done.stderr.startswith(plain.stderr)
    killed = python(fast / "run.py", "-c", "import os; os.kill(os.getpid(), 15)")
    assert killed.returncode == -signal.SIGTERM


@pytest.mark.parametrize("words", [[], ["missing.py"], ["no-such-command"], ["-S", "-c", "print(1)"]])
def test_a_command_that_cannot_run_is_refused(fast, words):
    done = python(fast / "run.py", *words)
    assert (done.returncode, done.stdout, len(our_lines(done))) == (2, "", 1)


def test_each_module_with_the_exported_weights_is_fast_in_every_process(fast, tmp_path):
    write("app/model.py", f"import sys; sys.path.append({str(ROOT)!r})\nfrom tests.exported_models import Scorer")
    Path("temporary").mkdir()
    done = python(fast / "run.py", write("app/script.py", USES_THE_MODEL), TMPDIR=str(tmp_path / "temporary"))
    assert done.stdout, done.stderr
    found, usage = json.loads(done.stdout)
    assert [name for name, holds in found.items() if not holds] == []
    assert (usage["fast"], usage["original"], len(usage["left_alone"])) == (12, 1, 1)
    left_alone, last = our_lines(done)
    assert "head.bias" in left_alone and "14 of 16" in last
    assert done.returncode == 1 and "exported_models.py" in done.stderr and str(fast) not in done.stderr
    assert not list(Path("temporary").glob("export-run-*"))


def test_several_exports_serve_one_script_and_a_broken_one_is_left_out(fast):
    top = Path("top").absolute()
    shutil.copytree(fast, top / "modules/Scorer")
    doubles = written(top / "modules/Doubles", *exported("Doubles"), "batch_size=2", "optimize=jit")
    torch.save(doubles.storage.read(doubles.HERE / "original.pt").state_dict(), "doubles.pt")
    write(top / "modules/Scorer/requirements.txt", "numpy==2\ntorch==2\n")
    write(top / "modules/Doubles/requirements.txt", "openvino==1\ntorch==2\n")
    write_combined(top, ["Scorer", "Doubles"])
    assert [folder.name for folder in exports_in(top)] == ["Doubles", "Scorer"] and exports_in(fast) == [fast]
    assert len({package.name for package in top.glob("modules/*/support_*")}) == 2
    assert (top / "requirements.txt").read_text().split() == ["numpy==2", "openvino==1", "torch==2"]
    script = """
        import json, sys, torch
        from pathlib import Path
        from tests.exported_models import Doubles, Scorer
        from top import model
        torch.set_grad_enabled(False)
        def nets():
            doubles = Doubles()
            doubles.load_state_dict(torch.load("doubles.pt"))
            return torch.nn.Sequential(doubles, Scorer()).eval()
        both = model.apply(nets())
        both[0].forward(torch.ones(2, 16)), both[1].forward(torch.ones(2, 16))
        assert model.calls(both)["fast"] == 2 and "forward" not in vars(model.remove(both)[1])
        Path("top/modules/Scorer/artifacts/checksums.json").unlink()
        both = nets()
        found = both(torch.ones(2, 16)).scores
        torch.testing.assert_close(found, Scorer.forward(both[1], Doubles.forward(both[0], torch.ones(2, 16))).scores)
        print(json.dumps(list(sys._export_run.summary().values())))
    """
    done = python(top / "run.py", write("script.py", dedent(script)), PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    of_doubles, of_scorer = json.loads(done.stdout)
    assert (of_doubles["fast"], of_scorer["fast"]) == (1, 0) and "checksums.json" in of_scorer["left_alone"][0]
