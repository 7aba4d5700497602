import importlib.metadata
import platform
import shutil

import numpy
import pytest
import torch

from bench_runner.core.errors import UsageError
from bench_runner.status import Unsupported
from tests import real_samples
from tests.harness import COMPARED, ROOT, VERIFIED, column, convnet, experiment, exported, needs, write
from tests.in_process import built

pytestmark = needs("onnxruntime", "openvino", "nncf", "onnxscript")
WITH_TORCHAO = needs("torchao")
HAS_VNNI = torch.cpu._is_vnni_supported()
VECTORS = ["data=custom", f"data.target={ROOT}/tests/exported_models.py:vectors", "batch_size=8"]
OUTLIER = [*exported("Outlier", "[batch,64]"), *VECTORS]
SMOOTHS = [*exported("Smooths", "[batch,2,chunk]"), "model.task=separation", "model.sample_rate=8000", "chunk_size=500"]


def write_song(path, samples):
    pytest.importorskip("soundfile").write(path, numpy.stack([samples, samples], 1), 8000, "FLOAT")
    return path


@pytest.mark.parametrize("precision", ["int8", "int8_dynamic"])
@pytest.mark.parametrize("mode", [pytest.param("default", marks=WITH_TORCHAO), "onnxruntime", "openvino"])
@pytest.mark.slow
def test_the_sensitive_layer_is_kept_in_float_and_without_that_it_is_a_mismatch(sweep, mode, precision):
    if (mode, precision) == ("openvino", "int8_dynamic") and not HAS_VNNI:
        pytest.skip("needs a CPU with VNNI")
    setting = [f"optimize={mode}", f"precision={precision}", "precision.float_layers=null,[]"]
    repaired, plain = sweep(*OUTLIER, *setting, base=VERIFIED)
    assert (repaired["status"], repaired["verification"]) == ("ok", "passed"), repaired["error"] or repaired["warnings"]
    # Without VNNI, OpenVINO's 16-bit sums can saturate, and a second layer may have to go.
    count = len(repaired["float_layers"])
    assert repaired["float_layers"][0] == "layers.2" and count <= 1 + (mode == "openvino" and not HAS_VNNI)
    assert repaired["layers_by_type"] == {"int8": 4 - count, "fp32": count}
    assert 0.99 < repaired["cosine_similarity"] < 1 and repaired["relative_error"] > 1e-3
    assert (repaired["calibrated_on"], repaired["verified_items"]) == ("data", 32) and repaired["quantize_s"] > 0
    assert plain["status"] == "mismatch" and "cosine similarity" in plain["error"]


@WITH_TORCHAO
def test_static_int8_takes_inputs_of_any_number_of_dimensions(sweep):
    (row,) = sweep(*exported("Ranks", "[batch,64]"), *VECTORS, "precision=int8", base=VERIFIED)
    assert (row["status"], row["layers_by_type"]) == ("ok", {"int8": 3, "fp32": 2}), row["error"]
    assert 1e-4 < row["relative_error"] < 0.05


@WITH_TORCHAO
def test_its_flops_are_those_of_the_float_model(sweep):
    (row,) = sweep(*OUTLIER, "precision=int8_dynamic", "precision.float_layers=[]", "profile=true")
    assert row["flops"] == 4 * 2 * 8 * 64 * 64, row["warnings"]


@WITH_TORCHAO
def test_a_limit_that_no_repair_meets_is_a_mismatch(sweep):
    (row,) = sweep(*OUTLIER, "precision=int8", "verify.min_snr_db=90", base=VERIFIED)
    assert (row["status"], row["float_layers"]) == ("mismatch", []) and "needs 90.0 dB" in row["error"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("mode", ["compile", "aot"])
@WITH_TORCHAO
@pytest.mark.slow
def test_compiled_modes_quantize_convolutions(sweep, warm_compiler, samples, mode):
    data = ["data=image_folder", f"data.path={samples}/images", "batch_size=16", "verify.min_cosine=0.99"]
    (row,) = sweep(*convnet(), *data, "suite=inference", f"optimize={mode}", "precision=int8", base=VERIFIED)
    assert (row["status"], row["compute_type"]) == ("ok", "int8"), row["error"]
    assert 1e-4 < row["relative_error"] < 0.1 and row["layers_by_type"]["int8"] > 1


@pytest.mark.slow
def test_noise_is_said_and_never_recommended(cli):
    model = [*exported("Wide", "[batch,64]"), "precision=int8", "optimize=onnxruntime"]
    said = " ".join(cli(*COMPARED, *model).out.split())
    assert "noise_only" in said and "calibrated only on noise" in said and "Use precision=int8" not in said


@WITH_TORCHAO
@pytest.mark.slow
def test_what_cannot_be_int8_says_so(sweep):
    (train,) = sweep(*OUTLIER, "suite=train", "precision=int8")
    assert train["status"] == "unsupported" and "inference only" in train["error"]
    for row in sweep(*SMOOTHS, "precision=int8_dynamic", "optimize=default,onnxruntime,openvino"):
        assert row["status"] == "unsupported" and "Nothing was computed in int8" in row["error"]
    (row,) = sweep(*OUTLIER, "precision=int8", "precision.float_layers=[layers.22]")
    assert "layers.2" in row["error"].partition("layers.22")[2]
    with pytest.raises(UsageError, match="needs labels"):
        experiment(*SMOOTHS, "verify.min_agreement=0.9")


def test_pytorchs_modes_refuse_int8_beside_a_torch_that_torchao_does_not_import_with(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.9.1+cu128" if name == "torch" else version(name))
    with pytest.raises(Unsupported, match=r"needs torch 2\.10 or later"):
        built("inference", *OUTLIER, "precision=int8_dynamic", "precision.float_layers=[]")


@pytest.mark.slow
def test_a_song_is_calibrated_on_one_half_and_verified_on_the_other(sweep, cli):
    noise = numpy.random.default_rng(0).uniform(-0.05, 0.05, 8000)
    write_song("even.wav", noise), write_song("louder.wav", noise * numpy.repeat([1, 10], 4000))
    setting = ["precision=int8", "optimize=onnxruntime", "verify.input=even.wav,louder.wav", "suite=[inference,track]"]
    rows = sweep(*SMOOTHS, *setting, "suite.track.length=1s", base=VERIFIED)
    assert column(rows, "status") == ["ok", "ok", "mismatch", "mismatch"], column(rows, "error")
    assert all(30 < row["snr_db"] < 60 for row in rows[:2]) and "SNR" in rows[3]["error"]
    cli("collect")
    words = ["reproduce", rows[0]["signature"], "--from", "outputs/results.parquet", "--trust", "output_dir=theirs"]
    assert rows[0]["signature"] in cli(*words, "dry_run=true").out


@pytest.mark.parametrize("source", ["images", "picture", "stems", "stream"])
def test_no_sample_is_both_calibrated_and_verified_on(samples, source):
    write("stream.py", "import torch\ndef data():\n    yield from torch.arange(12.0).view(3, 4, 1).expand(3, 4, 64)\n")
    overrides = {
        "images": [*convnet(), "data=image_folder", f"data.path={samples}/images"],
        "picture": [*convnet(), f"verify.input={min(samples.glob('images/**/*.jpg'))}"],
        "stems": [*SMOOTHS, "model.sample_rate=44100", "data=stems", f"data.path={samples}/stems"],
        "stream": [*OUTLIER, "data.target=stream.py:data"],
    }[source]
    benchmark = built("inference", *overrides, "batch_size=3")
    calibrated, verified = (
        {item.numpy().tobytes() for (x,) in benchmark.samples.batches(purpose, benchmark.inputs)[0] for item in x}
        for purpose in ("calibration", "held_out")
    )
    assert len(calibrated) > 1 and len(verified) > 1 and not calibrated & verified


def test_the_calibration_data_and_the_limit_enter_the_signature_of_int8_alone():
    write_song("a.wav", numpy.zeros(9)), write_song("b.wav", numpy.ones(9)), shutil.copy("a.wav", "copy.wav")
    choices = ["verify.input=a.wav", "verify.input=copy.wav", "verify.input=b.wav", "verify.min_snr_db=20", "seed=0"]
    int8, fp32 = (
        [experiment(*SMOOTHS, f"precision={name}", one).signature for one in choices] for name in ("int8", "fp32")
    )
    assert int8[0] == int8[1] and len(set(int8)) == 4 and len(set(fp32)) == 1


@pytest.mark.slow
def test_the_file_for_tensorrt_has_symmetric_int8_and_no_quantized_bias(tmp_path):
    import onnx

    from bench_runner.backends.runtime import onnx_int8

    (part,) = built("inference", *convnet(), "optimize=onnxruntime").programs[0].model.parts
    onnx_int8.quantize_static(part, tmp_path / "int8.onnx", [], [[torch.rand(1, 3, 8, 8)]], tmp_path, for_tensorrt=True)
    graph = onnx.load(tmp_path / "int8.onnx").graph
    weights = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    zeros = [weights[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert zeros and all(zero.dtype == numpy.int8 and not zero.any() for zero in zeros)


@pytest.mark.slow
def test_dynamic_int8_on_a_real_text_encoder_is_repaired(sweep, on_hub):
    pytest.importorskip("transformers"), on_hub(real_samples.MINILM)
    setting = ["suite=inference", "optimize=onnxruntime", "precision=int8_dynamic", "+data.kwargs.count=32"]
    (row,) = sweep(*real_samples.on_sentences(), *setting, "verify.min_cosine=0.995", base=VERIFIED)
    assert (row["status"], row["verification"]) == ("ok", "passed"), row["error"] or row["warnings"]
    assert row["cosine_similarity"] >= 0.995 and 0 < len(row["float_layers"]) < row["layers_by_type"]["int8"]
