"""What an optimizer holds. Agents import this, so it needs only torch."""

from torch import Tensor
from torch.optim import Optimizer


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
