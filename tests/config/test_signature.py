import shutil
from pathlib import Path

import pytest

from bench_runner.config.signature import signature
from tests.harness import experiment, known, write

pytestmark = pytest.mark.quick

GOLDEN = {
    "": "77975096966e",
    "model=htdemucs chunk_size=7.8s precision=amp_fp16 optimize=compile suite=inference": "76da44f74e7d",
    "model=waveunet batch_size=4 suite=train suite.train.optimizer=adam threads=2 seed=1": "0f0a41a48e41",
    "model=custom model.target=my.net:build model.input=[batch,8] +model.kwargs.norm=null": "433a1d4aec4e",
}


def sign(line):
    return experiment(*line.split()).signature


@pytest.mark.parametrize("line", GOLDEN)
def test_signatures_keep_their_meaning(line):
    assert sign(line) == GOLDEN[line]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("batch_size=2 precision=bf16", "precision=bf16 ++batch_size='2'"),
        ("", "model=resnet18 batch_size=1 chunk_size=224x224 threads=auto model.loss=cross_entropy"),
        ("suite.train.lr=1", "suite.train.lr=1e0"),
        ("suite.train.loss_scale=128", "suite.train.loss_scale=128.0"),
        ("suite.train.optimizer=none", "suite.train.optimizer=null"),
        ("model=waveunet chunk_size=0.5s", "model=waveunet chunk_size=500ms"),
        ("optimize=channels_last", "optimize.channels_last=true"),
        ("", "device=cuda:1 timing.warmup=3 timeout_s=5 name=x output_dir=y strict=true model.label=z"),
    ],
)
def test_spelling_and_place_do_not_matter(first, second):
    assert sign(first) == sign(second)


def test_everything_else_does():
    changes = [
        "seed=0",
        "seed=1",
        "threads=1",
        "batch_size=2",
        "chunk_size=225",
        "chunk_size=224x225",
        "cudnn_benchmark=true",
        "model=resnet50",
        "model.num_classes=3",
        "precision=fp32_strict",
        "precision=tf32",
        "optimize=jit",
        "suite=inference",
        "suite=train",
        "suite.train.lr=0.5",
        "suite.train.batch_size=2",
        "suite.inference.batch_size=2",
    ]
    assert len({sign(change) for change in changes}) == len(changes)


def test_a_new_null_key_changes_nothing_but_a_null_argument_does():
    planned = experiment()
    assert signature(planned.plain | {"added_later": None}) == planned.signature
    assert experiment(*known("Scales", norm="null")).signature != experiment(*known("Scales")).signature


def test_a_model_file_keeps_its_signature_across_edits_spellings_and_clones(monkeypatch):
    def sign_target(path):
        return sign(f"model=custom model.target={path}:build model.input=[batch,4]")

    write("repo/.git/HEAD", "")
    write("repo/my/net.py", "old")
    write("repo/other/net.py", "old")
    first = sign_target("repo/my/net.py")
    shutil.copytree("repo", "clone")
    write("clone/my/net.py", "edited")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert sign_target(Path("clone/my/net.py").absolute()) == sign_target("~/repo/other/../my/net.py") == first
    assert sign_target("repo/other/net.py") != first
