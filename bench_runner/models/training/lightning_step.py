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


def _lightning_base(module: nn.Module) -> type | None:
    """The module's LightningModule class, which `lightning` or `pytorch_lightning` may define."""
    return next((cls for cls in reversed(type(module).__mro__) if cls.__name__ == "LightningModule"), None)


def is_lightning(module: nn.Module, method: str) -> bool:
    """Whether the module is a LightningModule that defines this method."""
    base = _lightning_base(module)
    return base is not None and getattr(type(module), method) is not getattr(base, method)


class LightningStep:
    """A LightningModule's training step. A real Trainer stands behind it, which logs nothing and never loops."""

    def __init__(self, module: Any, device: torch.device, scaler: torch.amp.GradScaler) -> None:
        package = str(getattr(_lightning_base(module), "__module__", "")).partition(".core")[0]
        lightning = importlib.import_module(package)
        logging.getLogger(package).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", ".*barebones.*")
        environments = importlib.import_module(f"{package}.plugins.environments")
        plugins = [environments.LightningEnvironment()]  # or it would take SLURM's tasks for ranks
        if scaler.is_enabled():
            plugins.append(lightning.plugins.MixedPrecision("16-mixed", device.type, scaler))
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            plugins=plugins,
            barebones=True,
            max_steps=_PLANNED_STEPS,
            max_epochs=1,
        )
        trainer.fit_loop.max_epochs = -1
        trainer.state.fn = lightning.trainer.states.TrainerFn.FITTING
        trainer.training = True
        trainer.strategy.connect(module)
        module.trainer = trainer
        module.to(device).setup("fit")
        module.configure_model()
        self._trainer = trainer
        self._module = module
        self._batch_index = 0

    def start(self) -> None:
        """Makes the optimizers and calls the hooks of a run's start. The weights must have their type and layout."""
        trainer = self._trainer
        module = self._module
        trainer.strategy.setup_optimizers(trainer)
        self._optimizers = trainer.strategy._lightning_optimizers
        if module.automatic_optimization and len(self._optimizers) > 1:
            raise Unsupported("Lightning steps several optimizers only with automatic_optimization = False.")
        if not module.automatic_optimization:  # Then each of its optimizers counts towards `global_step`.
            trainer.fit_loop.epoch_loop.manual_optimization.on_run_start()
        module.on_fit_start()
        module.on_train_start()
        module.on_train_epoch_start()
        parameters = inspect.signature(module.training_step).parameters.values()
        takes_any_number = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
        self._takes_index = len(parameters) > 1 or takes_any_number

    def __call__(self, batch: Any) -> Any:
        module = self._module
        index = self._batch_index
        batch = module.on_after_batch_transfer(batch, 0)
        module.on_train_batch_start(batch, index)
        output = module.training_step(batch, index) if self._takes_index else module.training_step(batch)
        if module.automatic_optimization:
            loss = output["loss"] if isinstance(output, Mapping) else output
            if loss is not None:
                self._optimize(loss)
                if not isinstance(output, Mapping):
                    output = {"loss": loss.detach()}
        module.on_train_batch_end(output, batch, index)
        self._batch_index += 1
        return output

    def _optimize(self, loss: torch.Tensor) -> None:
        """Does what Lightning's automatic optimization does with a loss."""
        trainer = self._trainer
        module = self._module
        index = self._batch_index
        (optimizer,) = self._optimizers
        module.on_before_zero_grad(optimizer)
        module.optimizer_zero_grad(0, index, optimizer)
        trainer.strategy.backward(loss, optimizer)
        module.optimizer_step(0, index, optimizer, lambda: loss)
        trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" and not config.reduce_on_plateau and (index + 1) % config.frequency == 0:
                module.lr_scheduler_step(config.scheduler, None)
