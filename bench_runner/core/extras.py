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
    "tensorrt": "tensorrt",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "torchao": "torchao",
}
# msst's own pin would replace torch, so its extra holds only its dependencies.
_AFTERWARDS = {"msst": " && pip install --no-deps msst==0.1.0"}
# Beside an older one it does not import, and makes transformers fail too.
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
    """Without importing it."""
    return importlib.util.find_spec(module) is not None


def needs_newer_torch(module: str) -> str | None:
    """The release that it needs, if this torch is older."""
    least = _LEAST_TORCH.get(module)
    return least if least and Version(importlib.metadata.version("torch")).release < Version(least).release else None


def install_command(module: str) -> str:
    if release := needs_newer_torch(module):
        return f"pip install 'torch>={release}' '.[{EXTRA_OF_MODULE[module]}]'"
    return f"pip install '.[{EXTRA_OF_MODULE[module]}]'{_AFTERWARDS.get(module, '')}"


def package_of(module: str) -> str:
    return _PACKAGE_OF_MODULE.get(module, module.replace("_", "-"))


def is_known(module: str) -> bool:
    """False if the package's name is only taken to be the module's."""
    return module in (*EXTRA_OF_MODULE, *_PACKAGE_OF_MODULE, *_BUILT_FROM_SOURCE, *_TIED_TO_TORCH)


def pip_command(modules: Sequence[str]) -> str:
    """For any top-level modules, and from any folder."""
    tied = [
        name
        for name, dependents in _TIED_TO_TORCH.items()
        if name in modules or (set(dependents) & set(modules) and not is_installed(name))
    ]
    built = [package_of(module) for module in modules if module in _BUILT_FROM_SOURCE]
    plain = [package_of(module) for module in modules if module not in (*tied, *_BUILT_FROM_SOURCE, *_AFTERWARDS)]
    groups = ((tied, _beside_this_torch()), (plain, ""), (built, " --no-build-isolation"))
    commands = [f"pip install {' '.join(names)}{options}" for names, options in groups if names]
    return " && ".join([*commands, *(install_command(module) for module in modules if module in _AFTERWARDS)])


def _beside_this_torch() -> str:
    """The arguments that keep pip from replacing torch, or from fetching a build for another device."""
    version, _, build = importlib.metadata.version("torch").partition("+")
    has_own_index = re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", build)
    return f" torch=={version}" + (f" --index-url https://download.pytorch.org/whl/{build}" if has_own_index else "")


def require(module: str, needed_for: str) -> None:
    if not is_installed(module):
        is_extra = module in EXTRA_OF_MODULE
        fix = (
            f"In the bench-runner checkout, run: {install_command(module)}"
            if is_extra
            else f"Run: {pip_command([module])}"
        )
        raise UsageError(f"{needed_for} needs {module}, which is not installed. {fix}")
