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
