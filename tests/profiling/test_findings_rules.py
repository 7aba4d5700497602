"""The rules on given evidence, for what needs a GPU, several cores or several ranks."""

from dataclasses import asdict

import pytest

from bench_runner.profiling.findings.dependence import can_be_batched
from bench_runner.profiling.findings.evidence import Evidence, Frame, Sample
from bench_runner.profiling.findings.observed import Loader, Observed, Saving, Site, StackEntry, Trials
from bench_runner.profiling.findings.rules import find
from bench_runner.profiling.findings.source import Sources
from bench_runner.profiling.profile import Layer, ModuleProfile, Phase, Profile, Rank
from bench_runner.scripts.place import Place

pytestmark = pytest.mark.quick

SCRIPT = """\
loader = DataLoader(data)
image = decode(path)
for x in loader:
    x = x.to(device)
    loss = model(x)
    total += loss.item()
    torch.save(model, path)
    dist.barrier()
"""
MAKE, DECODE, LOOP, COPY, CALL, READ, SAVE, BARRIER = range(1, 9)


class Run:
    """Ten seconds of SCRIPT, in 100 steps."""

    def __init__(self, folder):
        self.file = str(folder / "script.py")
        (folder / "script.py").write_text(SCRIPT)

    def place(self, line):
        return Place(self.file, line)

    def sample(self, phase, line, time_s):
        return Sample(phase=phase, stack=(Frame(self.file, line, "<module>"),), callee=None, time_s=time_s)

    def site(self, **fields):
        return Site(name="Net", place=self.place(CALL), calls=100, time_s=8, **fields)

    def loader(self, **fields):
        return Loader(place=self.place(MAKE), loops=[self.place(LOOP)], batches=100, **fields)

    def rank(self, *samples, number=0, idle=None, workers=(), **observed):
        observed.setdefault("sites", [self.site()])
        return Evidence(
            rank=number,
            timed_s=10,
            observed=asdict(Observed(**observed)),
            samples=[self.sample(*sample) for sample in samples],
            worker_samples=[self.sample(Phase.LOADER, *sample) for sample in workers],
            device_idle_share=idle,
        )

    def find(self, *evidence, layers=()):
        phases = {Phase.FORWARD: 0.08, Phase.OTHER: 0.02}
        module = ModuleProfile(
            name="Net", method="forward", file=self.file, line=CALL, parameters=1, calls=100, shapes=[],
            distinct_shapes=1, time_s=8, share=0.8,
        )  # fmt: skip
        profile = Profile(
            command="", has_finished=True, device="cpu", startup_s=1, watched_s=10, steps=100, step_phases_s=phases,
            modules=[module], lines=[], layers=list(layers),
            ranks=[Rank(rank=part.rank, steps=100, step_phases_s=phases, timeline=[]) for part in evidence],
        )  # fmt: skip
        return [(found.kind, found.line, round(found.share, 3)) for found in find(profile, list(evidence))]


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_a_read_costs_the_devices_idle_time_and_not_its_wait(run):
    wait = (Phase.OTHER, READ, 6)
    assert run.find(run.rank(wait, idle=0.3)) == [("device_wait", READ, 0.3)]
    assert run.find(run.rank(wait, idle=0.02)) == []


def test_a_copy_waits_only_on_a_gpu(run):
    copy = (Phase.TRANSFER, COPY, 1.5)
    assert run.find(run.rank(copy, idle=0.3)) == [("blocking_copy", COPY, 0.15)]
    assert run.find(run.rank(copy)) == []


@pytest.mark.parametrize(
    ("cores", "busy_cores", "line"),
    [(8, 2, MAKE), (2, 1.5, DECODE), (2, 0.1, MAKE)],
    ids=["spare cores", "no spare cores", "workers that wait"],
)
def test_more_workers_are_advised_only_if_they_can_help(run, cores, busy_cores, line):
    loaders = [run.loader(workers=2, wait_s=5, busy_cores=busy_cores)]
    assert run.find(run.rank(cores=cores, loaders=loaders, workers=[(DECODE, 9)])) == [("starved_loader", line, 0.5)]


def test_restarts_cost_their_wait_without_the_first_batchs_work(run):
    loaders = [run.loader(workers=1, wait_s=5, restarts=10, restart_wait_s=4.5)]
    assert run.find(run.rank(loaders=loaders, workers=[(DECODE, 5)])) == [("loader_restarts", MAKE, 0.4)]


@pytest.mark.parametrize(
    ("cores", "saving", "share"),
    [
        (8, Saving(0.5, 0.4), 0.4),
        (8, Saving(0.5, -0.1), None),
        (8, Saving(0.2, 0.2), None),
        (4, Saving(0.2, 0.2), 0.16),
    ],
    ids=["too small to gain", "noise", "a small gain", "more than the cores"],
)
def test_threads(run, cores, saving, share):
    sites = [run.site(threads=8, trials=Trials(fewer_threads=saving, threads=4))]
    expected = [("too_many_threads", CALL, share)] * (share is not None)
    assert run.find(run.rank(cores=cores, sites=sites)) == expected


@pytest.mark.parametrize(("operators", "expected"), [(5000, [("python_bound", CALL, 0.6)]), (20, [])])
def test_a_model_is_bound_by_python_only_with_many_operators(run, operators, expected):
    layer = Layer(
        module="Net", name="", kind="Net", forward_s=0.08, backward_s=0, python_s=0.06, calls=1, operators=operators,
        flops=0, bytes=0, dtype="fp32", compute_share=0, bandwidth_share=0, bound=None,
    )  # fmt: skip
    assert run.find(run.rank(), layers=[layer]) == expected


def test_a_straggler_is_one_finding_and_the_wait_for_it_is_none(run):
    saves = run.rank((Phase.OTHER, SAVE, 4))
    waits = run.rank((Phase.OTHER, BARRIER, 4), number=1)
    assert run.find(saves, waits) == [("straggler", SAVE, 0.4)]


def test_a_cause_in_all_ranks_is_one_finding(run):
    ranks = [run.rank((Phase.OTHER, SAVE, 4), number=number) for number in range(2)]
    assert run.find(*ranks) == [("slow_line", SAVE, 0.4)]


def test_the_largest_comes_first(run):
    found = run.find(run.rank((Phase.OTHER, SAVE, 5), loaders=[run.loader(wait_s=4)]))
    assert found == [("slow_line", SAVE, 0.5), ("starved_loader", MAKE, 0.4)]


INDEPENDENT = [
    "for x in data:\n  x = x[None]\n  x = model(x)\n  results.append(x)",
    "results = [model(x) for x in data]",
    "for i in range(9):\n  best = max(best, model(data[i]))",
    "import torch\nfor x in bar:\n  y = model(torch.tensor(x))\n  torch.save(y, path)\n  bar.set_postfix(y=y)",
    "for x, y in data:\n  if model(x) == y:\n    hits += 1",
    "def predict(x):\n  x = model(x)\n  results.append(x)\nfor x in data:\n  predict(x)",
]
DEPENDENT = [
    "for x in data:\n  h = model(x, h)",
    "for _ in range(9):\n  y = model(tokens)\n  tokens = cat([tokens, y])",
    "for _ in range(9):\n  env.step(model(env.observe()))",
    "for _ in range(9):\n  a = model(state)\n  if a > 0:\n    state += 1",
    "while not done:\n  done = model(x)",
    "def predict(x):\n  return model(x).item()\nfor _ in range(9):\n  obs, r = env.step(predict(obs))",
    "def predict(x):\n  y, self.h = model(x, self.h)\nfor x in data:\n  predict(x)",
    "def predict(x, env):\n  env.step(model(x))\nfor _ in range(9):\n  predict(env.state, env)",
    "def move(a):\n  global state\nfor _ in range(9):\n  move(model(observe()))",
    "def serve(x):\n  return model(x)",
]


@pytest.mark.parametrize("code", INDEPENDENT + DEPENDENT)
def test_calls_can_be_batched_unless_they_depend_on_each_other(tmp_path, code):
    file = tmp_path / "script.py"
    file.write_text(code)
    stack = []
    for call in ("model(", "predict("):
        for number, text in enumerate(code.splitlines(), 1):
            if call in text and "def " not in text:
                stack.append(StackEntry(str(file), number, True, (number, end_of_call(text, call))))
    assert can_be_batched(stack, Sources(), has_loader_of_single_items=False) == (code in INDEPENDENT)


def end_of_call(text, call):
    start = text.index(call)
    ends = range(start + len(call), len(text) + 1)
    return next(end for end in ends if text.count("(", start, end) == text.count(")", start, end))
