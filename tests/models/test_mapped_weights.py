import pytest
import torch
from torch import nn

from bench_runner.models.checkpoints.mapped_weights import unmap_weights

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("offset", [0, 24, 29])
def test_a_copy_leaves_the_file_and_keeps_its_alignment(tmp_path, offset):
    values = torch.arange(12.0)
    (file := tmp_path / "weights").write_bytes(bytes(offset) + values.numpy().tobytes())
    storage = torch.UntypedStorage.from_file(str(file), shared=True, nbytes=offset + values.nbytes)
    module = nn.Linear(4, 3)
    module.weight.data = torch.empty(0).set_(storage[offset:], 0, (3, 4), (1, 3))
    module.register_buffer("table", torch.empty(0).set_(storage[offset:], 0, (12,), (1,)))
    unmap_weights(module)
    storage.fill_(0)
    assert torch.equal(module.weight, values.view(4, 3).T) and module.weight.stride() == (1, 3)
    assert torch.equal(module.table, values)
    assert [x.data_ptr() % 64 for x in (module.weight, module.table)] == [offset] * 2
