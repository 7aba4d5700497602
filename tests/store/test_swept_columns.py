import subprocess
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest

import bench_runner
from tests.harness import QUICK, experiment, kept, write
from tests.stored import command, store_sweep

MLP = [*kept("mlp"), "model.input=[batch,4]"]


def test_each_swept_key_is_a_column_of_its_type(cli):
    cli("-m", *QUICK, *MLP, "suite=train", "+model.kwargs.width=2,4", "suite.train.lr=1,0.5")
    cli("-m", *QUICK, *MLP, "suite=inference", "+model.kwargs.width=8", "model.strict=true,false")
    types = pyarrow.parquet.read_schema("outputs/results.parquet")
    keys = ["model.kwargs.width", "suite.train.lr", "model.strict"]
    assert [str(types.field(key).type) for key in keys] == ["int64", "double", "bool"]
    for table in (pandas.read_parquet("outputs/results.parquet"), bench_runner.load()):
        assert table.groupby("model.kwargs.width").parameters.max().to_dict() == {2: 19, 4: 35, 8: 67}
    assert "model.kwargs.width" in cli("show", "--format", "csv", "--all").out.splitlines()[0]


@pytest.mark.quick
def test_a_key_with_several_types_is_text_and_a_rebuilt_file_is_the_same():
    for values in ("2,4", "wide,[1]"):
        store_sweep(*MLP, "suite=inference", f"+model.kwargs.width={values}")
    grown = pandas.read_parquet("outputs/results.parquet")
    assert sorted(grown["model.kwargs.width"]) == ["2", "4", "[1]", "wide"]
    Path("outputs/results.parquet").unlink()
    command("collect")
    pandas.testing.assert_frame_equal(grown, pandas.read_parquet("outputs/results.parquet"))


def test_show_has_the_commit_and_takes_two_spellings_of_a_path_for_one(cli):
    write("net.py", "from torch.nn import Identity")
    write("other/.keep", "")
    author = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "net.py"], [*author, "commit", "-qm", "a"]):
        subprocess.run(["git", *words], check=True)
    Path("link").symlink_to(Path.cwd())
    model = [*QUICK, "model=custom", "model.target=net.py:Identity", "model.input=[batch,4]", "suite=inference"]
    for root in (".", "other/..", "link"):
        cli(*model, f"model.root={root}")
    shown = cli("show", experiment(*model).signature).out
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
    assert commit in shown and "root" not in shown
