import pytest

from tests.exporting.folders import alone
from tests.harness import ROOT

FILE = f"{ROOT}/tests/own_steps.py"


@pytest.mark.slow
def test_the_folder_applies_its_setting_to_the_users_own_step(exported_from):
    job = [
        f"model.{key}={FILE}:{name}"
        for key, name in (("target", "Net"), ("example", "records"), ("step", "whole_step"))
    ]
    settings = ["optimize=jit", "suite.train.accumulate=2"]
    claim = exported_from("model=custom", *job, "suite=train", "batch_size=8", *settings)
    assert claim["own_step"] == "whole_step" and claim["relative_error"] < 1e-5
    alone(f"""
        import copy, runpy
        job = runpy.run_path({FILE!r})
        plain = job["Net"]()
        net = copy.deepcopy(plain)
        eager_sizes = []
        net.layers.register_forward_hook(lambda _, inputs, output: eager_sizes.append(len(output)))
        steps = job["whole_step"](plain), model.wrap(net, None, job["whole_step"](net))
        for size in (8, 8, 8, 6):
            eager_sizes.clear()
            batch = job["records"](size)
            for step in steps:
                step(batch)
            assert size == 8 or eager_sizes == [3, 3]
        torch.testing.assert_close(net.state_dict(), plain.state_dict())
        eager_sizes.clear()
        steps[1](job["records"](8))
        assert not eager_sizes and "forward" not in vars(net)
    """)
