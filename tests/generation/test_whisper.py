"""whisper-tiny on synthetic speech."""

import pytest

from tests.harness import VERIFIED, needs, write
from tests.spoken import needs_espeak, sentences, write_speech

pytestmark = [pytest.mark.slow, needs("transformers", "jiwer", "soundfile"), needs_espeak]
VARIANTS = """
import torch, transformers

def plain():
    return transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")

def quantized():
    return torch.ao.quantization.quantize_dynamic(plain(), {torch.nn.Linear}, dtype=torch.qint8)
"""


def test_torchs_dynamic_quantization_is_a_mismatch(sweep, on_hub):
    on_hub("openai/whisper-tiny")
    write_speech("clips", sentences(4, part=0))
    write("net.py", VARIANTS)
    model = ["model=custom", "model.target=net.py:plain,net.py:quantized", "variants=[model.target]"]
    decoding = ["suite=generate", "suite.generate.new_tokens=48", "+suite.generate.kwargs.language=en"]
    plain, quantized = sweep(*model, *decoding, "verify.input=clips", "timing.iterations=1", base=VERIFIED)
    assert plain["status"] == "ok" and plain["realtime_factor"] > 0, plain["error"]
    assert quantized["status"] == "mismatch" and quantized["text_agreement"] < 1, quantized["error"]
    assert quantized["true_word_error_change"] > 0
    assert quantized["true_word_error"] - quantized["true_word_error_change"] < 0.7  # The original gets many words.
