"""A model of the user's own Hydra config."""

from pathlib import Path

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from bench_runner.models.model import Model
from bench_runner.models.sources.custom.build import model_of
from bench_runner.models.sources.hydra.spec import HydraModel
from bench_runner.models.user_code import add_import_folder


def build(config: HydraModel) -> Model:
    assert config.contents is not None
    for folder in (Path.cwd(), Path(config.root or Path.cwd())):
        add_import_folder(folder)
    try:
        module = instantiate(OmegaConf.create(config.contents))
    except InstantiationException as error:
        cause: BaseException = error
    else:
        return model_of(module, config, str(config.contents["_target_"]))
    while cause.__cause__ and (isinstance(cause, InstantiationException) or "Error loading" in str(cause)):
        cause = cause.__cause__
    raise cause  # Outside the handler, or Hydra's error and its cause would each lead to the other.
