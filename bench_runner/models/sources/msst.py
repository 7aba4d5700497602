"""A model of Music-Source-Separation-Training, built by MSST's own code."""

import importlib
import tempfile
from pathlib import Path
from typing import Any

from bench_runner.experiment.input_config import audio
from bench_runner.experiment.model_config import MsstModel
from bench_runner.experiment.msst_file import TUPLE, MsstAudio, to_msst_yaml, with_arguments
from bench_runner.models.model import Audio, Model
from bench_runner.models.tasks import Separation
from bench_runner.models.user_code import prefer_checkout


def build(config: MsstModel) -> Model:
    assert config.contents is not None
    contents = with_arguments(config.contents, config.kwargs) if config.kwargs else config.contents
    get_model_from_config = _entry_point(config.root)
    # MSST sees only our own rewrite of the file, which has no tag but the tuple's.
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(to_msst_yaml(contents))
        file.flush()
        try:
            module = get_model_from_config(config.type, file.name)[0]
        except Exception as error:
            cause = " ".join(str(error).replace(file.name, config.config).split())
            raise ValueError(f"MSST cannot build {config.type}: {cause}") from error
    if module is None:  # Older checkouts only print the error.
        raise ValueError(f"This checkout of MSST has no model.type={config.type}.")
    if getattr(module, "use_train_segment", False):
        module.use_train_segment = False  # as for the demucs package's HTDemucs
    own = MsstAudio.of(contents, config.config)
    signal = Audio(own.sample_rate, own.stems, own.hop, is_centred=False, sources=_sources(contents["training"]))
    return Model(module, Separation(config.loss), audio(own.channels), audio=signal)


def _sources(training: Any) -> list[str] | None:
    listed = training.get("instruments")
    names = [training["target_instrument"]] if training.get("target_instrument") else listed
    return list(map(str, names[TUPLE] if isinstance(names, dict) else names)) if names else None


def _entry_point(root: str | None) -> Any:
    name = "msst.utils.settings"
    if root and Path(root, "msst", "utils").is_dir():
        prefer_checkout(Path(root), "msst")
    elif root:
        prefer_checkout(Path(root), "utils")
        name = "utils.settings" if Path(root, "utils", "settings.py").exists() else "utils"
    return importlib.import_module(name).get_model_from_config
