"""A model on the fake clock whose ranks take a known time to exchange their gradients. Only a worker imports this."""

import sys
from pathlib import Path

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).parents[1]))
import fake_clock


def on_a_slow_network(exchange_s, **options):
    wrap = DistributedDataParallel.__init__

    def exchange(group, bucket):
        fake_clock.spend(exchange_s)
        return allreduce_hook(group, bucket)

    def wrap_with_hook(self, *args, **kwargs):
        wrap(self, *args, **kwargs)
        self.register_comm_hook(None, exchange)

    DistributedDataParallel.__init__ = wrap_with_hook
    return fake_clock.OnOneRank(**options)
