"""The six separators, as their packages build them: at full size, and narrow."""

import torch

from bench_runner.models.sources.build import build_model
from bench_runner.verify.checks.weights import check_generator, reveal
from tests.harness import SHARED_DATA, config_of

_MSST = {
    "BS-RoFormer": ("bs_roformer", "musdb18_bs_roformer"),
    "Mel-RoFormer": ("mel_band_roformer", "vocals_mel_band_roformer"),
    "MDX23C": ("mdx23c", "vocals_mdx23c"),
    "SCNet": ("scnet", "musdb18_scnet"),
}
_ROFORMER = {"dim": 8, "depth": 1, "heads": 1, "dim_head": 8, "mask_estimator_depth": 1}
_ROFORMER |= {"stft_n_fft": 64, "stft_win_length": 64, "stft_hop_length": 20, "dim_freqs_in": 33}
_NARROW = {
    "HTDemucs": (4096, {"channels": 8, "depth": 2, "nfft": 128, "t_layers": 2, "t_heads": 2, "dconv_depth": 1}),
    "HDemucs": (4096, {"channels": 8, "depth": 3, "nfft": 64, "dconv_depth": 1, "dconv_attn": 2, "dconv_lstm": 2}),
    "BS-RoFormer": (400, _ROFORMER | {"freqs_per_bands": "[16,17]"}),
    "Mel-RoFormer": (400, _ROFORMER | {"num_bands": 4, "sample_rate": 8000}),
    "MDX23C": (7168, {"num_channels": 8, "growth": 8, "num_scales": 1, "num_blocks_per_scale": 1}),
    "SCNet": (1024, {"dims": "[4,16]", "num_dplayer": 2, "conv_depths": "[1,1,1]", "nfft": 128, "win_size": 128}),
}
NAMES = list(_NARROW)


def full(name):
    if name not in _MSST:
        return [f"model={name.lower()}"]
    return [
        "model=msst",
        f"model.type={_MSST[name][0]}",
        f"model.config={SHARED_DATA}/msst/config_{_MSST[name][1]}.yaml",
    ]


def narrow(name):
    chunk, arguments = _NARROW[name]
    arguments = arguments | ({"hop_size": 64} if name == "SCNet" else {})
    return [*full(name), f"chunk_size={chunk}", *(f"+model.kwargs.{key}={value}" for key, value in arguments.items())]


def with_made_up_weights(model):
    """As a checkpoint, so that no LayerScale hides a fault."""
    torch.manual_seed(0)
    module = build_model(config_of(*model).model).module
    reveal(module, check_generator())
    torch.save(module.state_dict(), "made-up.pt")
    return [*model, "model.checkpoint=made-up.pt"]
