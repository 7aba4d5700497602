import json
from fractions import Fraction

import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

from bench_runner.core.errors import UsageError
from bench_runner.models.sources.build import build_model
from tests.harness import config_of, experiment, write
from tests.in_process import separate

demucs_states = pytest.importorskip("demucs.states")

from demucs.apply import apply_model  # noqa: E402
from demucs.htdemucs import HTDemucs  # noqa: E402
from demucs.pretrained import get_model  # noqa: E402

pytestmark = pytest.mark.quick

ARGUMENTS = {"sources": list("abcd"), "channels": 8, "t_layers": 0, "samplerate": 16000}
COMMIT = "c0ffee" + "0" * 34


def test_a_th_package_brings_its_own_class_and_arguments():
    saved = HTDemucs(**ARGUMENTS, segment=Fraction(39, 5))
    package = demucs_states.serialize_model(saved, OmegaConf.create({}))
    package["kwargs"] = package["kwargs"] | {"dropped_since": 1}
    torch.save(package, "955717e8-8726e21a.th")
    model = build_model(config_of("model=demucs", "model.checkpoint=955717e8-8726e21a.th").model)
    assert (model.facts["model"], model.facts["weights"], model.default_chunk.spelling) == (
        "htdemucs",
        "checkpoint",
        "7.8s",
    )
    assert all(map(torch.equal, model.module.parameters(), (p.half().float() for p in saved.parameters())))


@pytest.fixture
def cached_bag(tmp_path, monkeypatch):
    """The hub's cache as it is after a download of htdemucs_ft, with two small members."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--adefossez--HTDemucs-ft"
    write(repository / "refs/main", COMMIT)
    bag = {"models": ["f7e0c4bc", "d12395a8"], "weights": [[1, 0, 1, 3], [0, 1, 1, 1]]}
    folder = write(repository / f"snapshots/{COMMIT}/htdemucs_ft.yaml", json.dumps(bag)).parent
    for sig, segment in zip(bag["models"], (1, 0.5), strict=True):
        arguments = ARGUMENTS | {"segment": segment}
        metadata = {"klass": "demucs.htdemucs.HTDemucs", "args": "[]", "kwargs": json.dumps(arguments)}
        safetensors.torch.save_file(HTDemucs(**arguments).state_dict(), folder / f"{sig}.safetensors", metadata)


def test_a_pretrained_name_is_pinned_and_its_bag_separates_as_in_demucs(cached_bag):
    model = experiment("model=htdemucs", "model.name=htdemucs_ft").plain["model"]
    assert (model["label"], model["revision"]) == ("htdemucs_ft", COMMIT)
    mix, stems = separate("model=demucs", "model.name=htdemucs_ft", "suite.track.length=1.7s", "suite.track.shifts=2")[
        1:
    ]
    torch.testing.assert_close(
        stems, apply_model(get_model("htdemucs_ft"), mix[None], shifts=2)[0], atol=1e-5, rtol=1e-4
    )


def test_one_member_by_its_signature(cached_bag):
    model = build_model(config_of("model=htdemucs", "model.name=d12395a8").model)
    assert (model.default_chunk.spelling, model.facts["weights"]) == ("0.5s", "pretrained")


@pytest.mark.parametrize(("name", "message"), [("htdemucs_tf", "Did you mean htdemucs_ft"), ("mdx", "Demucs-mdx")])
def test_a_name_that_cannot_be_had(cached_bag, name, message):
    with pytest.raises(UsageError, match=message):
        experiment("model=htdemucs", f"model.name={name}")
