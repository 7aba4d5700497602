"""What must hold for any input. The examples are the same in every run."""

import json
import math
import tempfile
from decimal import Decimal
from fractions import Fraction

import pandas
import pytest
from hypothesis import HealthCheck, Phase, assume, example, given, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from bench_runner.config.chunk import Chunk
from bench_runner.config.compose.keywords import spell
from bench_runner.config.experiment import Experiment
from bench_runner.config.signature import signature
from bench_runner.core import tree, units
from bench_runner.core.columns import COLUMNS
from bench_runner.store.parquet.collect import collect
from bench_runner.store.parquet.foreign import read_rows
from bench_runner.store.record import Record, Result, now
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from tests.harness import experiment, known

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def without_constants_from_our_source(monkeypatch):
    """Hypothesis also draws the literals of all imported modules, so the examples would depend on the other tests."""
    if hasattr(providers, "_get_local_constants"):
        monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


def seeded(examples, shrinks=True):
    """Shrinking a failure runs hundreds of examples, which takes minutes where each one plans or writes a store."""
    phases = [Phase.explicit, Phase.generate]
    if shrinks:
        phases.append(Phase.shrink)
    return settings(
        max_examples=examples,
        phases=phases,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


TRICKY = [
    "1e3",
    "955717e8",
    "0123",
    "no",
    "null",
    "~",
    "2026-01-01",
    "1:30",
    " a ",
    "a\nb",
    "'",
    "#",
    "=",
    "\x85",
    "é€😀",
]
texts = st.sampled_from(TRICKY) | st.text(max_size=12)
floats = st.floats(allow_nan=False, allow_infinity=False)
scalars = st.none() | st.booleans() | st.integers() | floats | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=6
)


def whole(number):
    return [str(number), f"'{number}'", f"{number:_}", f"int({number}.0)", f"choice({number})"]


@st.composite
def spellings(draw):
    """For each setting of one experiment, all the ways to write it."""
    ms = draw(st.integers(1, 20_000))
    lr = draw(st.integers(1, 999))
    written = {
        "batch_size": whole(draw(st.integers(1, 5000))),
        "seed": whole(draw(st.integers(0, 2**32 - 1))),
        "model.width": whole(draw(st.integers(1, 64))),
        "chunk_size": [f"{ms}ms", f"{ms / 1000}s", f"{ms / 1000:.5f}S", f"'{ms} ms'"],
        "suite.train.lr": [f"{lr}e-5", f"{lr / 1e5:.7f}", f"{lr / 100}E-3"],
    }
    ways = [[f"{prefix}{key}={text}" for text in written[key] for prefix in ("", "++")] for key in written]
    ways.append(draw(st.sampled_from([["precision=amp_bf16", "precision.autocast=bf16"], ["precision=fp32", ""]])))
    defaults = ("threads=auto", "cudnn_benchmark=False", "suite.train.momentum=.9", "model.loss=l1", "data=synthetic")
    unhashed = (
        "device=cuda:3",
        "timing.warmup=7",
        "name=x",
        "timeout_s=9",
        "launcher=slurm",
        "baseline.precision=bf16",
    )
    return [["model=waveunet"], *ways, *([line, ""] for line in (*defaults, *unhashed))]


@seeded(20, shrinks=False)
@given(spellings(), st.data())
def test_spelling_never_changes_a_signature(ways, data):
    def signature_of_some_spelling():
        overrides = [data.draw(st.sampled_from(lines)) for lines in ways]
        shuffled = data.draw(st.permutations(overrides))
        return experiment(*filter(None, shuffled)).signature

    assert signature_of_some_spelling() == signature_of_some_spelling()


# Written out, so that a key which gets Role.UNHASHED by mistake fails here.
LEFT_OUT = (
    *("name", "output_dir", "dry_run", "fail_fast", "strict", "device", "launcher", "timing", "baseline", "verify"),
    *(
        "variants",
        "swept",
        "profile",
        "memory_limit",
        "save_allocations",
        "save_artifact",
        "timeout_s",
        "workdir",
        "snapshot",
        "data_stamp",
        "model.label",
        "model.default_chunk_size",
    ),
    *("helper_keys", "model.root", "model.trust_checkpoint", "suite.track.time_limit_s"),
    *(f"suite.{name}.only_with_data" for name in ("loader", "collate", "pipeline")),
)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=waveunet", "suite=[inference,train,track,loader,collate,pipeline]"],
        ["model=custom", "model.target=my.net:build", "model.input=[batch,4]", "+model.kwargs.width=3"],
        ["model=htdemucs", "launcher=slurm"],
    ],
)
def test_a_change_to_any_hashed_key_changes_the_signature_and_no_other_does(overrides):
    planned = experiment(*overrides)

    @seeded(15)
    @given(scalars)
    def check(value):
        for key, before in tree.leaves(planned.plain):
            changed = tree.copy(planned.plain)
            tree.put(changed, key, value)
            is_kept = tree.is_under(key, LEFT_OUT) or json.dumps(before) == json.dumps(value)
            assert (signature(changed) == planned.signature) == is_kept, key

    check()


arguments = st.none() | st.booleans() | st.integers() | floats | st.sampled_from(TRICKY[:9])


@seeded(20, shrinks=False)
@given(arguments, arguments)
def test_two_arguments_of_a_model_share_a_signature_only_if_they_are_the_same(first, second):
    signatures = {experiment(*known("Scales", x=spell(value, "x"))).signature for value in (first, second)}
    assert (len(signatures) == 1) == (repr(first) == repr(second))


amounts = st.decimals("0.001", "99999", places=3)
SIZES = {"B": 1, "KiB": 2**10, "kB": 10**3, "M": 2**20, "MB": 10**6, "GiB": 2**30, "GB": 10**9, "TiB": 2**40}
DURATIONS = {
    "s": 1,
    "ms": Decimal("1e-3"),
    "us": Decimal("1e-6"),
    "µs": Decimal("1e-6"),
    "μs": Decimal("1e-6"),
    "min": 60,
}


@seeded(200)
@given(amounts, st.sampled_from(list(SIZES)), st.sampled_from(["", " "]), st.sampled_from([str, str.lower, str.upper]))
def test_a_size_reads_as_its_amount_times_its_unit(amount, unit, gap, case):
    assume(amount * SIZES[unit] >= 1)
    assert abs(units.parse_size(case(f"{amount}{gap}{unit}")) - amount * SIZES[unit]) <= 0.5


@seeded(200)
@given(amounts, st.sampled_from(list(DURATIONS)), st.sampled_from(["", " "]))
def test_a_duration_likewise(amount, unit, gap):
    assert units.parse_seconds(f"{amount}{gap}{unit}") == float(amount * DURATIONS[unit])


@seeded(200)
@given(st.integers(1, 2**45), st.floats(1e-7, 1e5))
def test_what_is_printed_reads_back(count, seconds):
    """Less its commas, which are refused, since half the world would mean a decimal point."""
    assert units.parse_size(units.size(count).replace(",", "")) == pytest.approx(count, rel=0.0051)
    assert units.parse_seconds(units.seconds(seconds).replace(",", "")) == pytest.approx(seconds, rel=0.0051)


@seeded(300)
@given(
    st.text("0123456789.,-+e xsmGiB%²٣", max_size=8) | st.sampled_from(["9" * 400 + "GiB", "9" * 400 + "s", "1,5GB"])
)
def test_any_text_is_a_sound_amount_or_a_clear_error(text):
    for parse in (
        units.parse_size,
        units.parse_seconds,
        lambda text: Chunk.parse(Chunk.parse(text).spelling).length(1),
    ):
        try:
            amount = parse(text)
        except ValueError as error:
            assert "give" in str(error) or "more than zero" in str(error)
        else:
            assert 0 < amount < math.inf and "-" not in text and "1,5G" not in text


@seeded(200)
@given(st.integers(1, 10**9), st.sampled_from([8000, 44100, 48000]))
def test_a_chunk_keeps_its_length_through_its_stored_spelling(microseconds, rate):
    chunk = Chunk.parse(f"{Decimal(microseconds) / 1000:f}ms")
    assert Chunk.parse(chunk.spelling) == chunk
    assert chunk.length(rate) == max(1, round(Fraction(microseconds * rate, 10**6)))


KINDS = {"text": texts, "int": st.integers(-(2**63), 2**63 - 1), "float": floats, "bool": st.booleans(), "json": values}
NO_FIGURES = ("slurm_constraint", "added_columns")  # which take no arbitrary value
FIGURES = [name for name in list(COLUMNS)[list(COLUMNS).index("parameters") :] if name not in NO_FIGURES]
figures = st.lists(st.sampled_from(FIGURES), max_size=5).flatmap(
    lambda names: st.fixed_dictionaries({name: KINDS[COLUMNS[name].kind] for name in names})
)
samples = st.lists(st.fixed_dictionaries({"step": st.lists(floats, max_size=3)}), max_size=2)
runs = st.lists(st.tuples(st.dictionaries(texts, values, max_size=2), figures, samples), min_size=1, max_size=3)


def store_a_sweep(store, base, name, planned):
    """Stores a sweep of `runs`, checks that each of its files reads back, and returns its rows."""
    configs = [base | {"model": base["model"] | {"kwargs": kwargs}} for kwargs, _, _ in planned]
    experiments = [Experiment(signature(config), config) for config in configs]
    store.save_experiments(experiments)
    sweep = Sweep.create(store.sweeps_dir, experiments, name, "test")
    with sweep.claimed():
        for position, (saved, (_, columns, processes)) in enumerate(zip(experiments, planned, strict=True)):
            run_id = store.start_run(saved.signature, sweep.id, position)
            result = Result("inference", "ok", now(), values=columns, samples=processes)
            record = Record(str(run_id), saved.signature, saved.plain, {}, [result])
            path = store.record_path(saved.signature, run_id)
            record.save(path)
            assert Record.load(path) == record
            assert repr(store.load_experiment(saved.signature).plain["model"]) == repr(saved.plain["model"])
    loaded = Sweep.load(sweep.folder)
    assert (loaded.name, repr(loaded.experiments)) == (name, repr(experiments))
    rows = sweep_rows(store, loaded)
    for row, (_, columns, _) in zip(rows, planned, strict=True):
        assert columns.items() <= row.items()
    return rows


def test_what_is_stored_comes_back():
    base = experiment(*known("Scales"), "suite=inference").plain

    @seeded(40, shrinks=False)
    @given(st.lists(runs, min_size=1, max_size=2), texts)
    @example([[({}, {"parameters": -(2**63)}, []), ({}, {"parameters": 2**63 - 1}, [])]], "1e3")
    def check(sweeps, name):
        with tempfile.TemporaryDirectory() as folder:
            store = Store(folder)
            rows = []
            times = []
            for planned in sweeps:
                rows += store_a_sweep(store, base, name, planned)
                times += [
                    seconds for _, _, processes in planned for process in processes for seconds in process["step"]
                ]
                assert collect(store) == len(rows)  # The second time, the first sweep's rows are copied.
            assert not store.damaged
            assert read_rows(store.results_path) == rows
            assert pandas.read_parquet(store.samples_path).time_s.tolist() == times

    check()
