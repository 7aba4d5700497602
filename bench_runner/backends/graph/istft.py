"""`torch.istft` from operators that trace quickly. PyTorch's own traces a loop over the window, for minutes."""

import torch
from torch import Tensor
from torch.nn import functional


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """As torch.istft. The arguments are not checked, since the model has already run with the real one."""
    hop = hop_length or n_fft // 4
    norm = "ortho" if normalized else None
    if window is None:
        window = torch.ones(win_length or n_fft, dtype=input.dtype.to_real(), device=input.device)
    margin = n_fft - len(window)
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    spectra = input.transpose(-1, -2)
    if return_complex:
        frames = torch.fft.ifft(spectra, norm=norm)
    else:
        frames = torch.fft.irfft(spectra[..., : n_fft // 2 + 1], n_fft, norm=norm)
    count = frames.shape[-2]
    start = n_fft // 2 if center else 0
    whole = n_fft + hop * (count - 1)
    end = whole - start if length is None else min(whole, start + length)
    envelope = _overlap_add((window * window).expand(count, n_fft), hop)[start:end]
    signal = _overlap_add(frames * window, hop)[..., start:end] / envelope
    if length and length > end - start:
        return functional.pad(signal, (0, length - (end - start)))
    return signal


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Adds up frames of shape (..., frames, samples), one of which starts every `hop` samples."""
    overlaps = -(-frames.shape[-1] // hop)
    if missing := overlaps * hop - frames.shape[-1]:
        frames = functional.pad(frames, (0, missing))
    pieces = frames.unflatten(-1, (overlaps, hop)).unbind(-2)
    shifted = [functional.pad(piece, (0, 0, at, overlaps - 1 - at)) for at, piece in enumerate(pieces)]
    return sum(shifted[1:], shifted[0]).flatten(-2)
