"""Reads an audio file for a model."""

import numpy
import torch
from torch import Tensor


def read_audio(path: str, sample_rate: int, channels: int, length: int | None = None) -> Tensor:
    """The first `length` samples, as (channels, time), in memory that numpy owns."""
    import soundfile

    try:
        samples, own_rate = soundfile.read(path, frames=length or -1, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise ValueError(f"{path} cannot be read as audio. Convert it to WAV or FLAC. ({error})") from None
    if own_rate != sample_rate:
        raise ValueError(f"{path} has {own_rate} samples a second, and the model takes {sample_rate}. Resample it.")
    if not len(samples):
        raise ValueError(f"{path} holds no samples.")
    if channels == 1:
        samples = samples.mean(axis=1, keepdims=True)
    elif samples.shape[1] not in (1, channels):
        raise ValueError(f"{path} has {samples.shape[1]} channels, and the model takes {channels}. Mix it down.")
    return torch.from_numpy(numpy.broadcast_to(samples.T, (channels, len(samples))).copy())
