"""Marks the edges of spans in a GPU's queue. The marks are read once the GPU has passed them, so nothing waits."""

from typing import Any

import torch


class CudaEvents:
    """Records events on the stream that is current when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)

    def __call__(self) -> Any:
        if is_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event


def is_capturing() -> bool:
    """While the script captures a CUDA graph, events may be neither recorded nor read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
