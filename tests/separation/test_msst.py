import importlib.util
import os
import re
from pathlib import Path

import pandas
import pytest
import torch

from bench_runner.core import extras
from bench_runner.core.errors import UsageError
from bench_runner.models.sources.build import build_model
from tests.harness import SHARED_DATA, column, config_of, expected_rows, experiment, needs_shared_data, write

needs_msst = pytest.mark.skipif(not importlib.util.find_spec("msst"), reason="needs the msst package")

TINY = """\
audio:
  chunk_size: 8192
  num_channels: 2
  sample_rate: 16000
model:
  dim: 8
  depth: 1
  stereo: true
  heads: 1
  dim_head: 8
  stft_n_fft: 64
  stft_hop_length: 32
  stft_win_length: 64
  freqs_per_bands: !!python/tuple
    - 16
    - 17
training:
  instruments: [vocals, other]  # café
  target_instrument: vocals
  optimizer: adamw
  lr: 1e-3
  use_amp: true
inference:
  num_overlap: 2
"""


def msst(file="tiny.yaml", kind="bs_roformer"):
    return ["model=msst", f"model.type={kind}", f"model.config={file}"]


@pytest.mark.quick
def test_the_file_gives_sizes_optimizer_and_overlap_unless_they_are_typed():
    write("tiny.yaml", TINY)
    config = experiment(*msst(), "suite=[train,track]").plain
    train, track = config["suite"]["train"], config["suite"]["track"]
    assert (config["chunk_size"], train["optimizer"], train["lr"], track["overlap"]) == (8192, "adamw", 0.001, 0.5)
    assert experiment(*msst(), "suite.train.optimizer=sgd").plain["suite"]["train"]["optimizer"] == "sgd"


@pytest.mark.parametrize(
    "saved",
    [
        TINY.replace("\n", "\r\n").encode("utf-8-sig"),
        TINY.encode("utf-16"),
        TINY.replace(": ", ":\xa0").replace("\n  ", "\n\xa0 ").encode(),
        TINY.encode("cp1252"),
        ("---\n# mine\n\n" + TINY.replace("\n", "  \n").replace("1e-3", "0.001")).encode(),
        TINY.replace("\n    - 16\n    - 17", " [16, 17]").rstrip().encode(),
    ],
)
@pytest.mark.quick
def test_the_file_enters_the_signature_by_its_meaning(saved):
    write("tiny.yaml", TINY)
    Path("other (1).yml").write_bytes(saved)
    assert experiment(*msst("other (1).yml")).signature == experiment(*msst()).signature
    write("edited.yaml", TINY.replace("dim: 8", "dim: 16"))
    assert experiment(*msst("edited.yaml")).signature != experiment(*msst()).signature


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TINY + "x: !!python/object/apply:os.mkdir [ran]", r"line 25.*!!python/object/apply:os.mkdir is refused"),
        (TINY + "x: !!python/tuple [!!python/name:os.system '']", "!!python/name:os.system is refused"),
        (TINY.replace("adamw", "prodigy"), "suite.train.optimizer=adamw"),
        (TINY.replace("  sample_rate: 16000\n", ""), "none of audio.sample_rate, training.samplerate"),
        (TINY.replace("8192", "8,192"), "audio.chunk_size is '8,192'"),
        (TINY.replace("training:", "training:\n  model_type: scnet"), "is for model.type=scnet"),
        ("seed: 1", "not a config of MSST"),
        ("<!DOCTYPE html>", "web page"),
    ],
    ids=range(8),
)
@pytest.mark.quick
def test_a_bad_file_is_refused_before_msst_sees_it(text, message):
    write("tiny.yaml", text)
    with pytest.raises(UsageError, match=message):
        experiment(*msst())
    assert not Path("ran").exists()


@needs_msst
def test_every_benchmark_runs_and_reproduces_without_the_file(sweep, cli):
    write("tiny.yaml", TINY)
    rows = sweep(*msst(), "suite=[inference,train,track]", "suite.track.length=1s", "+model.kwargs.depth=2")
    assert column(rows, "status") == ["ok"] * 3, column(rows, "error")
    assert rows[0]["input_shape"] == [1, 2, 8192] and rows[2]["output_shape"][-2:] == [2, 16000]
    assert "use_amp is true" in rows[0]["warnings"]
    Path("tiny.yaml").unlink()
    cli("reproduce", rows[0]["signature"], "+model.kwargs.depth=1")
    before, after = pandas.read_parquet("outputs/results.parquet").parameters[::3]
    assert after < before


ONE_STEM = {
    "bs_roformer": TINY,
    "bs_conformer": TINY,
    "mel_band_roformer": (MEL := re.sub(r"  freqs_per_bands.*17\n", "  num_bands: 4\n", TINY, flags=re.DOTALL)),
    "mel_band_conformer": MEL,
}


@needs_msst
@pytest.mark.parametrize("kind", ONE_STEM)
@pytest.mark.quick
def test_the_loss_of_one_stem_compares_each_item_with_its_own_target(kind):
    write("tiny.yaml", ONE_STEM[kind])
    module = build_model(config_of(*msst(kind=kind)).model).module.eval()
    mix = torch.randn(3, 2, 8192)
    with torch.no_grad():
        separated = module(mix).reshape(3, 1, 2, 8192)
        assert module(mix, separated) == 0
        total, (waveform, spectra) = module(mix, separated + 1, return_loss_breakdown=True)
    assert waveform.item() == pytest.approx(1) and spectra > 0 and total == waveform + spectra


@needs_msst
def test_one_stem_trains(sweep):
    write("tiny.yaml", MEL)
    rows = sweep(*msst(kind="mel_band_roformer"), "suite=[inference,train,pipeline]", "batch_size=2")
    assert column(rows, "status") == ["ok"] * 3, column(rows, "error")
    assert rows[0]["output_shape"] == [2, 2, 8192] and rows[1]["config"]["model"]["loss"] == "model"


@needs_msst
@pytest.mark.quick
def test_an_argument_that_the_class_lacks_is_left_out_only_if_it_is_off():
    def build(*overrides):
        return build_model(config_of(*msst(), *overrides).model)

    write("tiny.yaml", TINY.replace("  depth: 1", "  depth: 1\n  fast: true\n  noise: 0.0"))
    with pytest.raises(ValueError, match=r"BSRoformer has no argument fast.*add \+model.kwargs.fast=null"):
        build()
    torch.save(build("+model.kwargs.fast=null").module.state_dict(), "m.ckpt")
    warnings = build("+model.kwargs.fast=null", "model.checkpoint=m.ckpt").facts["warnings"]
    assert re.findall(r"no argument (\w+)", " ".join(warnings)) == ["fast", "noise"]


@pytest.mark.parametrize(
    "load",
    [
        "from nets.one import Net",
        "try:\n  from nets.one import Net\n except ImportError as e:\n  raise ImportError('pip install a') from e",
    ],
)
def test_one_command_installs_all_that_a_type_lacks(sweep, load):
    write("tiny.yaml", TINY)
    write("fork/utils.py", f"def get_model_from_config(kind, path):\n {load}")
    write("fork/nets/one.py", "import absent_first\nfrom .two import Net")
    write("fork/nets/two.py", "import torch\nfrom absent_second.layers import Net")
    write("fork/nets/unused.py", "import absent_third")
    (row,) = sweep(*msst(), "model.root=fork", "suite=inference")
    assert row["error"].endswith("Run: pip install absent-first absent-second")


def test_a_library_that_is_installed_and_does_not_import(sweep):
    write("tiny.yaml", TINY)
    write("site-packages/fast_audio.py", "raise OSError('libcudart.so: cannot open')")
    write("fork/utils.py", "import sys\nsys.path.append('site-packages')\nimport fast_audio")
    (row,) = sweep(*msst(), "model.root=fork", "suite=inference")
    assert "libcudart.so" in row["error"] and "pip uninstall -y fast-audio && pip install fast-audio" in row["error"]


CLONE = Path(os.environ.get("MSST_CLONE", "unset")).absolute()
needs_clone = pytest.mark.skipif(not CLONE.is_dir(), reason="set MSST_CLONE to a clone of MSST")
ROFORMER = "beartype einops librosa rotary_embedding_torch"


def measured_in_clone(sweep, kind, file):
    short = ["suite=inference", f"chunk_size={4096 if 'former' in kind else 31744}", "timing.iterations=1"]
    (row,) = sweep(*msst(CLONE / f"configs/config_{file}.yaml", kind), f"model.root={CLONE}", *short)
    return row


@needs_clone
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "file", "imports"),
    [
        ("apollo", "apollo", ""),
        ("bandit", "dnr_bandit_bsrnn_multi_mus64", "asteroid pedalboard pytorch_lightning spafe torchaudio"),
        ("bandit_v2", "dnr_bandit_v2_mus64", "librosa pytorch_lightning torchaudio"),
        ("bs_conformer", "vocals_bs_conformer", ROFORMER),
        ("bs_mamba2", "musdb18_bs_mamba2", "beartype einops mamba_ssm rotary_embedding_torch"),
        ("bs_roformer", "musdb18_bs_roformer", ROFORMER),
        ("conformer", "musdb_conformers", "conformer"),
        ("experimental_mdx23c_stht", "musdb18_mdx23c_stht", ""),
        ("htdemucs", "musdb18_htdemucs", "demucs einops openunmix"),
        ("mdx23c", "musdb18_mdx23c", ""),
        ("mel_band_conformer", "musdb18_mel_band_conformer", ROFORMER),
        ("mel_band_conformer", "vocals_mel_band_conformer", ROFORMER),
        ("mel_band_roformer", "vocals_mel_band_roformer", ROFORMER),
        ("moises_light", "musdb18_moises_light", "moises_light"),
        ("scnet", "musdb18_scnet", ""),
        ("scnet_tran", "musdb18_scnet_tran", "einops rotary_embedding_torch"),
        ("scnet_unofficial", "vocals_scnet_unofficial", "beartype einops torchaudio"),
        ("segm_models", "musdb18_segm_models", "segmentation_models_pytorch"),
        ("torchseg", "musdb18_torchseg", "torchseg"),
    ],
)
def test_each_type_of_a_full_clone_runs_unless_it_lacks_a_package_and_then_names_it(sweep, kind, file, imports):
    """`imports` are the libraries that the type's code imports, beyond those that all of MSST does."""
    installed = [module for module in imports.split() if importlib.util.find_spec(module)]
    missing = [module for module in imports.split() if module not in installed]
    row = measured_in_clone(sweep, kind, file)
    assert row["status"] == ("error" if missing else "ok"), row["error"]
    if missing:
        named = row["error"].partition("No module named ")[2].partition(".")[0].split(", ")
        assert set(missing) <= set(named) and not any(map(importlib.util.find_spec, named)), row["error"]
        assert row["error"].endswith(extras.pip_command(named))


@needs_clone
@pytest.mark.slow
def test_swin_upernet_of_a_full_clone_asks_for_transformers_4(sweep):
    if int(pytest.importorskip("transformers").__version__.partition(".")[0]) < 5:
        pytest.skip("needs transformers 5")
    row = measured_in_clone(sweep, "swin_upernet", "vocals_swin_upernet")
    assert row["status"] == "error" and "pip install 'transformers<5'" in row["error"]


@pytest.mark.parametrize("module", ["utils/settings.py", "utils.py"])
def test_a_checkout_builds_the_model_with_its_own_code(sweep, module):
    write("tiny.yaml", TINY)
    write("fork/layers.py", "import torch\nNet = lambda bands: torch.nn.Conv1d(2, 2, 1, bias=type(bands) is tuple)")
    load = "config = yaml.load(open(path), yaml.FullLoader); return Net(config['model']['freqs_per_bands']), config"
    write(f"fork/{module}", f"import yaml\nfrom layers import Net\ndef get_model_from_config(kind, path): {load}")
    (row,) = sweep(*msst(), "model.root=fork", "suite=inference")
    assert row["parameters"] == 6 and "layers" in row["source_files"], row["error"]


@needs_msst
def test_the_msst_command(cli):
    write("my tiny.yaml", TINY)
    flags = ["--model_type", "bs_roformer", "--config_path", "my tiny.yaml", "--device", "cpu", "--batch_size", "2"]
    planned = cli("msst", *flags, "dry_run=true").out
    assert re.findall(r"fp32 +(\w+)", planned) == ["default", "compile", "channels_last", "jit"]
    assert planned.count("amp_fp16") == 0
    on_gpu = cli("msst", *flags, "--device", "cuda:0", "dry_run=true").out
    assert (on_gpu.count("amp_fp16"), on_gpu.count("+tf32"), on_gpu.count("true")) == (6, 1, 1)

    counts = ["--num_iterations", "3", "--warmup_iterations", "2", "--chunk_size", "4096", "timing.processes=1"]
    out = cli("msst", *flags, *counts, "optimize=default,channels_last,jit").out
    table = pandas.read_parquet("outputs/results.parquet")
    assert table.status.tolist() == ["ok", "unsupported", "ok"], table.error.tolist()
    assert (table.samples[0], table.warmup_steps[0], table.input_shape[0]) == (3, 2, "[2,2,4096]")
    assert f"parameters: {table.parameters[0]:,.0f}" in out


@needs_msst
@pytest.mark.parametrize("expected", expected_rows("msst"))
@pytest.mark.slow
def test_real_files(sweep, expected):
    if "torchaudio" in expected["note"]:
        pytest.importorskip("torchaudio")
    model = msst(SHARED_DATA / "msst" / expected["file"], expected["model_type"])
    assert experiment(*model).plain["chunk_size"] == int(expected["chunk_size"])
    chunk = 4096 if "conformer" in expected["model_type"] else 31744
    (row,) = sweep(*model, "suite=inference", f"chunk_size={chunk}", "timing.iterations=1", "threads=auto")
    if expected["parameters"]:
        assert row["parameters"] == int(expected["parameters"]), row["error"]
    elif "sage" in expected["note"]:
        assert row["status"] == "ok" and "no argument sage_attention" in row["warnings"], row["error"]
    else:
        assert row["status"] == "error" and "pip install mamba-ssm" in row["error"] and "\n" not in row["error"]


def narrowed(name):
    """The real file, with MDX23C's channels cut to an eighth. At full width it takes minutes to train on one core."""
    text = (SHARED_DATA / f"msst/config_{name}.yaml").read_text()
    return write(f"{name}.yaml", re.sub(r"(num_channels|growth): 128", r"\1: 16", text))


@needs_msst
@needs_shared_data
@pytest.mark.parametrize(
    ("name", "kind", "chunk"),
    [
        ("musdb18_bs_roformer", "bs_roformer", 4608),
        ("musdb18_scnet", "scnet", 11025),
        ("vocals_mdx23c", "mdx23c", 31744),
    ],
)
@pytest.mark.slow
def test_real_files_run_every_benchmark(sweep, name, kind, chunk):
    model = msst(narrowed(name), kind)
    short = [f"chunk_size={chunk}", f"suite.track.length={chunk + 99}", "suite.track.overlap=0", "timing.iterations=1"]
    rows = sweep(*model, *short, "suite=[inference,train,track]", "threads=auto")
    assert column(rows, "status") == ["ok"] * 3, column(rows, "error")


@needs_msst
@needs_shared_data
@pytest.mark.slow
def test_a_chunk_that_does_not_suit_the_hop(sweep):
    once = ["suite=inference", "timing.iterations=1", "threads=auto"]
    (mdx,) = sweep(*msst(narrowed("vocals_mdx23c"), "mdx23c"), "chunk_size=44100", *once)
    assert "It takes 31744 and 64512." in mdx["error"]
    mel = msst(SHARED_DATA / "msst/config_vocals_mel_band_roformer.yaml", "mel_band_roformer")
    assert sweep(*mel, "chunk_size=11025", *once)[0]["output_shape"] == [1, 2, 10752]


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (2, 1)])
def test_msst_test_prints_the_checks_and_fails_on_a_mismatch(cli, factor, code):
    write("tiny.yaml", TINY)
    forward = f"def forward(self, x): return x * ({factor} if torch.jit.is_tracing() else 1)"
    write(
        "fork/utils.py",
        f"import torch\nclass Net(torch.nn.Module):\n  {forward}\nget_model_from_config = lambda *_: [Net()]",
    )
    flags = ["--model_type", "any", "--config_path", "tiny.yaml", "--device", "cpu", "model.root=fork"]
    out = cli("msst", "test", *flags, "optimize=default,jit", code=code).out
    assert f"optimize=jit: {'failed' if code else 'passed'}" in out and "shape [1, 2, 8192]" in out
    assert ("SNR 0.0 dB" if code else "identical") in out and "noise and random weights" in out


@needs_msst
def test_fit_says_that_msst_itself_trains_in_fp16(cli):
    write("tiny.yaml", TINY)
    assert "use_amp" in cli("fit", *msst(), "device=cpu", "suite=train", "batch_size=2").out
