"""Optional dependencies, and the command that installs each."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Sequence

from packaging.version import Version

from bench_runner.core.errors import UsageError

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
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    "nncf": "openvino",
    "ctranslate2": "ctranslate2",
    "jiwer": "hf",
    "tensorrt": "tensorrt",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "torchao": "torchao",
}
# msst's own pin would replace torch, so its extra holds only its dependencies.
_AFTERWARDS = {"msst": " && pip install --no-deps msst==0.1.0"}
# Beside an older torch, torchao does not import, and makes transformers fail too.
_LEAST_TORCH = {"torchao": "2.10"}

# What models import, where the package has another name than its module.
_PACKAGE_OF_MODULE = {
    "Bio": "biopython",
    "PIL": "pillow",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "clip": "openai-clip",
    "cv2": "opencv-python",
    "dac": "descript-audio-codec",
    "dateutil": "python-dateutil",
    "dora": "dora-search",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "git": "GitPython",
    "open_clip": "open-clip-torch",
    "pywt": "PyWavelets",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "whisper": "openai-whisper",
    "yaml": "pyyaml",
}
# These compile CUDA code against the installed torch, which pip's build environment hides.
_BUILT_FROM_SOURCE = ("mamba_ssm", "causal_conv1d", "flash_attn")
# These load only beside the build of torch that they were made for, so they go in before what depends on them.
_TIED_TO_TORCH = {
    "torchaudio": ("openunmix", "asteroid", "torch_audiomentations", "speechbrain"),
    "torchvision": ("timm", "torchseg", "segmentation_models_pytorch"),
}


def is_installed(module: str) -> bool:
    """Returns whether a module could be imported, without importing it."""
    return importlib.util.find_spec(module) is not None


def needs_newer_torch(module: str) -> str | None:
    """Returns the release of torch that a module needs, if the installed one is older."""
    least = _LEAST_TORCH.get(module)
    if least and Version(importlib.metadata.version("torch")).release < Version(least).release:
        return least
    return None


def install_command(module: str) -> str:
    """Returns the command that installs the extra with this module, from the bench-runner checkout."""
    extra = EXTRA_OF_MODULE[module]
    torch_release = needs_newer_torch(module)
    if torch_release:
        return f"pip install 'torch>={torch_release}' '.[{extra}]'"
    return f"pip install '.[{extra}]'{_AFTERWARDS.get(module, '')}"


def package_of(module: str) -> str:
    """Returns the name that pip knows a module by."""
    return _PACKAGE_OF_MODULE.get(module, module.replace("_", "-"))


def is_known(module: str) -> bool:
    """Returns whether a module's package is known, and not only guessed from its name."""
    return module in (*EXTRA_OF_MODULE, *_PACKAGE_OF_MODULE, *_BUILT_FROM_SOURCE, *_TIED_TO_TORCH)


def pip_command(modules: Sequence[str]) -> str:
    """Returns a command that installs any top-level modules, and leaves torch as it is."""
    tied = [
        name
        for name, dependents in _TIED_TO_TORCH.items()
        if name in modules or (set(dependents) & set(modules) and not is_installed(name))
    ]
    built = [package_of(module) for module in modules if module in _BUILT_FROM_SOURCE]
    ordinary = [package_of(module) for module in modules if module not in (*tied, *_BUILT_FROM_SOURCE, *_AFTERWARDS)]
    commands = []
    if tied:
        commands.append(f"pip install {' '.join(tied)} {_beside_this_torch()}")
    if ordinary:
        commands.append(f"pip install {' '.join(ordinary)}")
    if built:
        commands.append(f"pip install {' '.join(built)} --no-build-isolation")
    commands += [install_command(module) for module in modules if module in _AFTERWARDS]
    return " && ".join(commands)


def _beside_this_torch() -> str:
    """Returns the arguments that keep pip from replacing torch, or from fetching a build for another device."""
    version, _, build = importlib.metadata.version("torch").partition("+")
    arguments = f"torch=={version}"
    if re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", build):
        arguments += f" --index-url https://download.pytorch.org/whl/{build}"
    return arguments


def require(module: str, needed_for: str) -> None:
    """Raises UsageError, with the command that installs it, if a module is missing."""
    if is_installed(module):
        return
    if module in EXTRA_OF_MODULE:
        fix = f"In the bench-runner checkout, run: {install_command(module)}"
    else:
        fix = f"Run: {pip_command([module])}"
    raise UsageError(f"{needed_for} needs {module}, which is not installed. {fix}")
