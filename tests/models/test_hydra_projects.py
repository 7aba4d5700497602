import pytest

import bench_runner
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from tests.harness import QUICK, VERIFIED, column, experiment, write

INPUT = "model.input=[batch,4]"
CODE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, body, make_head, classes):
        super().__init__()
        self.body, self.head = body, make_head(body.out_features, classes)

    def forward(self, x):
        return self.head(self.body(x))
"""
MODEL = """
_target_: nets.small.Net
classes: ${data.classes}
body: {_target_: torch.nn.Linear, in_features: 4, out_features: 8}
make_head: {_target_: torch.nn.Linear, _partial_: true}
"""
SMALL = ["model=hydra", "model.config=project/conf/model/small.yaml", INPUT]


@pytest.fixture(autouse=True)
def project():
    write("project/src/nets/small.py", CODE)
    write("project/conf/model/small.yaml", MODEL), write("project/conf/nets/named_like_the_package.yaml", "")
    write("project/conf/model/wide.yaml", "defaults: [small]\nbody: {out_features: 32}")
    write("project/conf/data/few.yaml", "classes: 3"), write("project/conf/data/many.yaml", "classes: 10")
    write("project/conf/config.yaml", "defaults: [{model: small}, {data: few}, _self_]\nlogs: ${hydra:run.dir}")


def test_a_nested_config_is_composed_as_its_project_does_and_its_keys_sweep(sweep):
    rows = sweep(*SMALL, "+model.kwargs.body.out_features=8,16", "suite=inference")
    rows += sweep(*SMALL, 'model.overrides=["data=many"]', "suite=inference")
    assert column(rows, "parameters") == [40 + 27, 80 + 51, 40 + 90], column(rows, "error")
    assert set(column(rows, "model")) == {"small"}


def test_a_target_that_is_not_there_gives_its_own_error(sweep):
    rows = sweep(*SMALL, "+model.kwargs._target_=nets.smal.Net,absent_package.Net", "suite=inference")
    assert "No module named 'nets.smal'" in rows[0]["error"] and "pip install absent" in rows[1]["error"]


def test_the_projects_own_names_work_with_config_dir(cli):
    keys = ["model=small,wide", "model.classes=2,5", INPUT, "suite=inference"]
    cli("-m", "--config-dir", "project/conf", *QUICK, *keys)
    table = bench_runner.load().sort_values("parameters")
    assert list(table.parameters) == [58, 85, 226, 325] and list(table.model) == ["small", "small", "wide", "wide"]
    assert list(table["model.classes"]) == [2, 5, 2, 5]


def test_the_signature_is_of_the_contents_and_reproduces_without_the_file(cli, tmp_path):
    typed = experiment(*SMALL, *QUICK, "suite=inference", "+model.kwargs.body.out_features=32").signature
    wide = ["model=hydra", "model.config=project/conf/model/wide.yaml", INPUT, *QUICK, "suite=inference"]
    assert typed == experiment(*wide).signature != experiment(*SMALL, *QUICK, "suite=inference").signature
    cli(*wide)
    write("project/conf/model/wide.yaml", "_target_: torch.nn.Identity")
    cli("reproduce", typed)
    assert list(bench_runner.load(typed).parameters) == [259, 259]


def test_a_key_of_the_file_can_be_a_variant(sweep):
    swept = ["+model.kwargs.body.bias=true,false", "variants=[model.kwargs.body.bias]", "suite=inference"]
    assert column(sweep(*SMALL, *swept, base=VERIFIED), "status") == ["ok", "mismatch"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("width: 3", "no _target_"),
        ("net: {_target_: torch.nn.Identity}", "model.key to one of net"),
        ("_target_: torch.nn.Linear\nin_features: ???", r"\+model.kwargs.in_features="),
        ("_target_: [", "broken.yaml"),
    ],
)
@pytest.mark.quick
def test_a_config_that_cannot_be_built_says_what_to_give(text, message):
    write("broken.yaml", text)
    with pytest.raises(UsageError, match=message):
        plan_sweep(["model=hydra", "model.config=broken.yaml", INPUT])


@pytest.mark.parametrize("where", ["project/src/nets/__init__.py", "project/train.py"])
def test_the_projects_own_resolvers_apply(sweep, where):
    write("project/src/nets/__init__.py", "")
    registers = "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('times', lambda a, b: a * b)"
    write(where, registers + "\nif __name__ == '__main__':\n    raise SystemExit('It trained.')")
    write("project/conf/model/small.yaml", MODEL.replace("out_features: 8", 'out_features: "${times:2,8}"'))
    (row,) = sweep(*SMALL, "suite=inference")
    assert row["parameters"] == 80 + 51, row["error"]


@pytest.mark.quick
def test_a_projects_hydra_keys_are_not_dropped_in_silence():
    write(
        "project/conf/config.yaml", "defaults: [{model: small}, {data: few}, _self_]\nhydra: {job: {env_set: {A: b}}}"
    )
    assert any("hydra.job.env_set has no effect" in line for line in plan_sweep(SMALL).warnings)


def test_a_config_from_hydras_store_of_the_project_applies(sweep):
    registers = "ConfigStore.instance().store(group='data', name='stored', node={'classes': 10})"
    write("project/src/nets/__init__.py", f"from hydra.core.config_store import ConfigStore\n{registers}")
    (row,) = sweep(*SMALL, 'model.overrides=["data=stored"]', "suite=inference")
    assert row["parameters"] == 40 + 90, row["error"]


@pytest.mark.quick
def test_the_code_of_a_neighbouring_project_is_not_imported(tmp_path):
    write("neighbour/resolvers.py", f"open({str(tmp_path / 'imported')!r}, 'w')  # register_new_resolver")
    write("mine/net.yaml", "_target_: torch.nn.Linear\nin_features: ${times:2,2}")
    with pytest.raises(UsageError, match="Unsupported interpolation type times"):
        plan_sweep(["model=hydra", "model.config=mine/net.yaml", INPUT])
    assert not (tmp_path / "imported").exists()
