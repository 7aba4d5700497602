"""`export` and `check` on a row of free decoding."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from bench_runner.exporting import check as checking
from tests.exporting.folders import BRIEFLY, alone
from tests.exporting.test_privacy import holding
from tests.generation.writers import VOCABULARY, own_texts, prompt_file, prompts, writer
from tests.harness import VERIFIED, needs, write

pytestmark = needs("transformers", "jiwer")
NAME = "GPT2LMHeadModel"


@pytest.fixture(autouse=True)
def check_in_warm_server(pool, monkeypatch):
    monkeypatch.setattr(checking, "WorkerPool", lambda _: contextlib.nullcontext(pool))


def checked(cli, folder, *overrides):
    """The speed of so small a model is noise, so its claim is set aside."""
    file = Path(folder, "export.json")
    record = json.loads(file.read_text())
    record["measured"] |= {"speedup": 0.01, "speedup_low": None, "verdict": "same"}
    file.write_text(json.dumps(record))
    code = int(folder != "out")
    return json.loads(cli("check", folder, "--format", "json", *BRIEFLY, *overrides, code=code).out)


def edited(name, old, new):
    shutil.copytree("out", name)
    file = Path(name, "model.py")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    return name


def test_an_export_is_proven_shared_and_checked(sweep, cli):
    model = [*writer(), "suite=generate", "suite.generate.new_tokens=6", "+suite.generate.kwargs.num_beams=2"]
    (row,) = sweep(*model, prompt_file(6, "secret-prompts.txt"), base=VERIFIED)
    claim = json.loads(cli("export", row["signature"], "--out", "out", "--format", "json", *BRIEFLY).out)
    assert (claim["text_agreement"], claim["fast_call_share"], claim["applies"]) == (1, 1, True)
    assert claim["decoding"] == "2 beams, up to 6 new tokens" and claim["decoding"] in Path("out/README.md").read_text()
    assert claim["pipeline"] == {"beams": None, "sampling": "the same tokens"}
    assert 0 < claim["first_token_s"] < claim["time_s"] and claim["tokens_per_s"] > 0 and claim["preparation_s"] > 0

    lines = prompts(6)
    tokens = [torch.tensor([VOCABULARY.index(word) for word in line.split()]) for line in lines]
    private = [x.numpy().tobytes() for x in tokens if len(x) > 3] + [line.encode() for line in lines]
    assert not holding("out", *private, b"secret-prompts", str(Path.cwd()).encode())

    (expected,) = own_texts(lines[:1], max_new_tokens=6)
    alone(f"""
        net = model.load()
        tokens = net.generate(torch.tensor([{tokens[0].tolist()}]), max_new_tokens=6)[0, {len(tokens[0])}:]
        assert tokens[tokens != 2].tolist() == {[VOCABULARY.index(word) for word in expected]}
        assert model.calls(net)["fast"] == 1
    """)

    shutil.rmtree(NAME)
    synthetic = checked(cli, "out")
    assert (synthetic["holds"], synthetic["input"], synthetic["text_agreement"]) == (True, "made-up input", 1)
    write("other.txt", "\ufeff" + "\r\n".join(prompts(4, seed=5)))
    real = checked(cli, "out", "verify.input=other.txt")
    assert (real["holds"], real["input"], real["text_agreement"]) == (True, "other.txt", 1)

    torch.save([x[None] for x in tokens], "calls.pt")
    assert checked(cli, "out", "verify.input=calls.pt")["text_agreement"] == 1

    engine = "    model = generation.InTorch("
    other_logits = checked(cli, edited("logits", engine, f"    model.transformer.ln_f.eps = 0.5\n{engine}"))
    assert other_logits["relative_error"] > 1e-3
    runner = "    return generating.EngineRunner("
    dropping = "    model.generate = lambda *call, whole=model.generate: whole(*call)[:, :-1]\n"
    other_words = checked(cli, edited("words", runner, dropping + runner))
    assert other_words["relative_error"] < 1e-5 and other_words["text_agreement"] == 0


def test_fixed_decoding_is_refused(sweep, cli):
    (row,) = sweep(*writer(), "suite=generate", "suite.generate.new_tokens=2", "chunk_size=4")
    assert "verify.input" in cli("export", row["signature"], "--out", "out", code=2).err
    assert not Path("out").exists()
