import torch


class Spins(torch.nn.Module):
    """Keeps the GPU busy for 20 ms forward and 20 ms backward, while the CPU goes on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(3):  # The last round runs at full clock speed.
            start.record()
            torch.cuda._sleep(100_000_000)
            end.record()
            torch.cuda.synchronize()
        self.cycles = int(100_000_000 * 20 / start.elapsed_time(end))

    def forward(self, x):
        torch.cuda._sleep(self.cycles)
        y = x * self.weight
        if y.requires_grad:
            y.register_hook(lambda _: torch.cuda._sleep(self.cycles))
        return y


class Rounds(torch.nn.Linear):
    """Returns 1 + 2**-12 times its weight of one, which TF32's and fp16's ten bits round to 1."""

    def __init__(self):
        super().__init__(512, 512, bias=False)
        torch.nn.init.eye_(self.weight)

    def forward(self, x):
        return super().forward(torch.full_like(x, 1 + 2**-12))


class AllowsTf32(Rounds):
    def __init__(self):
        super().__init__()
        torch.backends.fp32_precision = "tf32"


class ReturnsItsLoss(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 1)

    def forward(self, x, target):
        return (super().forward(x)[:, 0] - target).square().mean()


class StaysOnTheCpu(torch.nn.Linear):
    """No CUDA graph can hold it."""

    def __init__(self):
        super().__init__(4, 4)

    def _apply(self, *_, **__):
        return self

    def forward(self, x):
        return super().forward(x.cpu())


class HoldsNearlyHalfTheCard(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("ballast", None)
        self.size = int(0.46 * torch.cuda.get_device_properties(0).total_memory)

    def forward(self, x):
        if self.ballast is None:
            self.ballast = torch.empty(self.size, dtype=torch.uint8, device=x.device)
        return super().forward(x)
