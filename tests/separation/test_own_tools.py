"""A separator gives what its own tool gives."""

import pytest
import torch

from bench_runner.models.sources.build import build_model
from tests.exporting.folders import BRIEFLY, alone
from tests.harness import config_of, needs, write
from tests.in_process import separate
from tests.separation.test_msst import TINY, msst, needs_msst
from tests.separators import narrow, with_made_up_weights

HTDEMUCS = """
audio: {chunk_size: 4000}
model: htdemucs
training: {segment: 0.5, samplerate: 8000, channels: 2, instruments: [vocals, other], target_instrument: null}
htdemucs: {channels: 8, depth: 2, nfft: 128, t_layers: 0, dconv_depth: 1}
inference: {num_overlap: 2, batch_size: 1}
"""


def snr_db(measured, theirs):
    return float(20 * torch.log10(theirs.norm() / (measured - theirs).norm()))


def by_msst(config, kind, mix):
    """As its inference.py does."""
    from msst.utils.audio_utils import denormalize_audio, normalize_audio
    from msst.utils.model_utils import demix
    from msst.utils.settings import get_model_from_config

    module, msst_config = get_model_from_config(kind, "tiny.yaml")
    module.load_state_dict(torch.load("made-up.pt"))
    msst_config.training.use_amp, msst_config.inference.batch_size = False, config.batch_size
    audio, level = normalize_audio(mix.numpy()) if msst_config.inference.get("normalize") else (mix.numpy(), None)
    stems = demix(msst_config, module.eval(), audio, torch.device("cpu"), kind).values()
    return torch.stack([torch.from_numpy(denormalize_audio(x, level) if level else x) for x in stems])


@needs_msst
@pytest.mark.parametrize("length", [3000, 8192, 13000, 30011])
@pytest.mark.parametrize(
    ("kind", "text", "batch_size"),
    [
        ("bs_roformer", TINY, 1),
        ("bs_roformer", TINY.replace("num_overlap: 2", "num_overlap: 3\n  normalize: true\n  chunk_size: 4096"), 2),
        ("bs_roformer", TINY.replace("num_overlap: 2", "num_overlap: 1"), 3),
        pytest.param("htdemucs", HTDEMUCS, 2, marks=needs("openunmix")),
    ],
    ids=["plain", "normalised", "no overlap", "htdemucs"],
)
@pytest.mark.quick
def test_a_track_is_msst_demix(kind, text, batch_size, length):
    write("tiny.yaml", text)
    model = with_made_up_weights(msst(kind=kind))
    config, mix, stems = separate(*model, f"suite.track.length={length}", f"batch_size={batch_size}")
    theirs = by_msst(config, kind, mix)
    assert snr_db(stems.reshape(theirs.shape), theirs) > 60


@needs_msst
@pytest.mark.slow
def test_an_export_is_msst_demix_on_another_track(sweep, cli):
    write("tiny.yaml", TINY.replace("num_overlap: 2", "num_overlap: 4\n  normalize: true"))
    model = [*with_made_up_weights(msst()), "suite=track", "suite.track.length=1s", "batch_size=1"]
    (row,) = sweep(*model)
    cli("export", row["signature"], "--out", "out", *BRIEFLY)
    mix = torch.randn(2, 70001) / 30 + 0.01
    torch.save((mix, by_msst(config_of(*model), "bs_roformer", mix)), "track.pt")
    alone("""
        mix, stems = torch.load("track.pt")
        assert error(model.separate(mix, 16000), stems) < 1e-3
    """)


@needs("demucs")
@pytest.mark.quick
def test_trained_htdemucs_keeps_its_padding():
    assert not build_model(config_of(*narrow("HTDemucs")).model).module.use_train_segment
    assert build_model(config_of(*with_made_up_weights(narrow("HTDemucs"))).model).module.use_train_segment
