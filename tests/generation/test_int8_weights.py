"""`precision=int8_weights`, from a sweep to an export."""

import json
from pathlib import Path

import pytest

from tests.exporting.folders import BRIEFLY, alone
from tests.generation.writers import prompt_file, writer
from tests.harness import VERIFIED, needs

pytestmark = [needs("transformers", "jiwer"), pytest.mark.slow]
SETTING = ["suite=generate", "suite.generate.new_tokens=4", "precision=int8_weights"]


@needs("torchao")
def test_pytorch_counts_the_products_with_int8_weights(sweep):
    (row,) = sweep(*writer(), *SETTING, "precision.float_layers=[]", "chunk_size=4")
    # Of GPT-2's layers only the head is an nn.Linear. Each of its two blocks has four more products, and attention.
    assert row["layers_by_type"] == {"int8_weights": 4, "fp32": 4 * 2 * 5}, row["error"]


@needs("openvino", "nncf")
def test_an_export_runs_in_openvino_alone_and_sends_no_statistics(sweep, cli):
    pytest.importorskip("torch", minversion="2.11")
    pytest.importorskip("transformers", minversion="5.27")
    model = writer("T5ForConditionalGeneration")
    (row,) = sweep(*model, *SETTING, "optimize=openvino", prompt_file(6), "verify.max_wer=0.5", base=VERIFIED)
    assert (row["status"], row["compute_type"]) == ("ok", "int8_weights+fp32"), row["error"]
    claim = json.loads(cli("export", row["signature"], "--out", "out", "--format", "json", *BRIEFLY).out)
    assert claim["fast_call_share"] == 1 and [file.name for file in Path("out").rglob("*.bin")] == ["weights.bin"]
    alone("""
        net = model.load()
        assert len(net.generate(torch.tensor([[5, 6, 7]]), num_beams=2, num_return_sequences=2, max_new_tokens=4)) == 2
        net.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, output_hidden_states=True)
        assert (model.calls(net)["fast"], model.calls(net)["original"]) == (1, 1)
        assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules
    """)
