"""One training step of a LightningModule, with the hooks that Lightning's own loop calls around it."""

import importlib
import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bench_runner.status import Unsupported

_PLANNED_STEPS = 100_000  # what a scheduler is told of the run's length


def _base_of(module: nn.Module) -> type | None:
    return next((kind for kind in type(module).__mro__[::-1] if kind.__name__ == "LightningModule"), None)


def is_lightning(module: nn.Module, method: str) -> bool:
    """Whether it is a LightningModule that defines this method."""
    base = _base_of(module)
    return base is not None and getattr(type(module), method) is not getattr(base, method)


class LightningStep:
    """A real Trainer stands behind the module, with no logging, and never runs its loop."""

    def __init__(self, module: Any, device: torch.device, scaler: torch.amp.GradScaler) -> None:
        package = str(getattr(_base_of(module), "__module__", "")).partition(".core")[0]
        lightning = importlib.import_module(package)
        logging.getLogger(package).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", ".*barebones.*")
        environments = importlib.import_module(f"{package}.plugins.environments")
        plugins = [environments.LightningEnvironment()]  # or it would take SLURM's tasks for ranks
        if scaler.is_enabled():
            plugins.append(lightning.plugins.MixedPrecision("16-mixed", device.type, scaler))
        self._trainer = trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            plugins=plugins,
            barebones=True,
            max_steps=_PLANNED_STEPS,
            max_epochs=1,
        )
        trainer.fit_loop.max_epochs = -1
        trainer.state.fn, trainer.training = lightning.trainer.states.TrainerFn.FITTING, True
        trainer.strategy.connect(module)
        module.trainer, self._module, self._index = trainer, module, 0
        module.to(device).setup("fit")
        module.configure_model()

    def start(self) -> None:
        """Once the weights have their type and layout."""
        trainer, module = self._trainer, self._module
        trainer.strategy.setup_optimizers(trainer)
        self._optimizers = trainer.strategy._lightning_optimizers
        if module.automatic_optimization and len(self._optimizers) > 1:
            raise Unsupported("Lightning steps several optimizers only with automatic_optimization = False.")
        if not module.automatic_optimization:  # Then each of its optimizers counts towards `global_step`.
            trainer.fit_loop.epoch_loop.manual_optimization.on_run_start()
        for hook in (module.on_fit_start, module.on_train_start, module.on_train_epoch_start):
            hook()
        parameters = inspect.signature(module.training_step).parameters
        self._takes_index = len(parameters) > 1 or any(one.kind == one.VAR_POSITIONAL for one in parameters.values())

    def __call__(self, batch: Any) -> Any:
        trainer, module, index = self._trainer, self._module, self._index
        batch = module.on_after_batch_transfer(batch, 0)
        module.on_train_batch_start(batch, index)
        returned = module.training_step(*(batch, index)[: 1 + self._takes_index])
        loss = returned["loss"] if isinstance(returned, Mapping) and module.automatic_optimization else returned
        if module.automatic_optimization and loss is not None:
            (optimizer,) = self._optimizers
            module.on_before_zero_grad(optimizer)
            module.optimizer_zero_grad(0, index, optimizer)
            trainer.strategy.backward(loss, optimizer)
            module.optimizer_step(0, index, optimizer, lambda: loss)
            trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
            for config in trainer.lr_scheduler_configs:
                if config.interval == "step" and not config.reduce_on_plateau and not (index + 1) % config.frequency:
                    module.lr_scheduler_step(config.scheduler, None)
            returned = returned if isinstance(returned, Mapping) else {"loss": loss.detach()}
        module.on_train_batch_end(returned, batch, index)
        self._index += 1
        return returned
