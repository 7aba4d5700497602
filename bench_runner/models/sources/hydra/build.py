"""Builds a model of the user's own Hydra config, with Hydra's `instantiate`."""

from pathlib import Path

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from bench_runner.models.imports.user_code import add_import_folder
from bench_runner.models.model import Model
from bench_runner.models.sources.custom.build import model_of
from bench_runner.models.sources.hydra.spec import HydraModel


def build(config: HydraModel) -> Model:
    assert config.contents is not None
    add_import_folder(Path.cwd())
    if config.root:
        add_import_folder(Path(config.root))
    try:
        module = instantiate(OmegaConf.create(config.contents))
    except InstantiationException as error:
        cause = _unwrapped(error)
    else:
        return model_of(module, config, str(config.contents["_target_"]))
    raise cause  # Outside the handler, or Hydra's error and its cause would each lead to the other.


def _unwrapped(error: BaseException) -> BaseException:
    """The error of the user's code, without those that Hydra raises around it."""
    while error.__cause__ and (isinstance(error, InstantiationException) or "Error loading" in str(error)):
        error = error.__cause__
    return error
