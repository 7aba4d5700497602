import pytest
import torch

from bench_runner.portable import needs
from bench_runner.status import Unsupported

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("least", "exactly", "text"),
    [
        ({"torch": "99.1.0"}, {}, r"needs torch 99.1.0 or later, and this is torch 2\.\d+.*requirements.txt"),
        ({}, {"torch": "2.1.0"}, "needs torch 2.1.0, and this is"),
        ({}, {"python": "3.8.1"}, "Use that Python"),
        ({"no-such-runtime": "1.0"}, {}, "no-such-runtime 1.0, which is not installed"),
    ],
)
def test_an_unsuitable_release_is_named(least, exactly, text):
    with pytest.raises(Unsupported, match=text):
        needs.packages(least, exactly)


def test_a_later_release_or_patch_is_taken():
    major, minor = torch.__version__.split(".")[:2]
    assert needs.packages({"torch": "2.8.5"}) is needs.packages(exactly={"torch": f"{major}.{minor}.99"}) is None


def test_an_unsuitable_device_is_named():
    needs.device("cpu", needs.features_of("cpu"))
    with pytest.raises(Unsupported, match="a device with avx9000, which this one lacks"):
        needs.device("cpu", [*needs.features_of("cpu"), "avx9000"])
    with pytest.raises(Unsupported, match=r"the GPU cuda:63.*device=cpu"):
        needs.device("cuda:63")
