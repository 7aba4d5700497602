"""The environment variables that turn torch.compile off. This module imports no torch."""

import os


def compile_switched_off_by() -> list[str]:
    """Returns the variables that are set so."""
    return [name for name in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE") if os.environ.get(name) == "1"]
