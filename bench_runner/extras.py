"""Optional dependencies, and the command that installs each."""

import importlib.util

from bench_runner.errors import UsageError

EXTRA_OF_MODULE = {
    "demucs": "demucs",
    "msst": "msst",
    "transformers": "hf",
    "huggingface_hub": "hf",
    "timm": "timm",
    "torchvision": "torchvision",
    "soundfile": "audio",
    "PIL": "image",
    "h5py": "hdf5",
    "diffq": "diffq",
}
# msst's own pin would replace torch, so its extra holds only its dependencies.
_AFTERWARDS = {"msst": " && pip install --no-deps msst==0.1.0"}


def is_installed(module: str) -> bool:
    """Without importing it."""
    return importlib.util.find_spec(module) is not None


def install_command(module: str) -> str:
    return f"pip install '.[{EXTRA_OF_MODULE[module]}]'{_AFTERWARDS.get(module, '')}"


def require(module: str, needed_for: str) -> None:
    if not is_installed(module):
        raise UsageError(
            f"{needed_for} needs {module}, which is not installed. "
            f"In the bench-runner checkout, run: {install_command(module)}"
        )
