import pytest
import torch

from bench_runner.backends.graph.istft import istft

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("length", [None, 700, 1000, 1100])
@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 64, "window": torch.hann_window(64)},
        {"n_fft": 64, "hop_length": 21, "window": torch.hann_window(64), "normalized": True},
        {"n_fft": 63, "hop_length": 10, "win_length": 40, "window": torch.hamming_window(40)},
        {"n_fft": 64, "hop_length": 64, "center": False},
        {"n_fft": 32, "win_length": 24, "onesided": False},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_gives_what_pytorchs_own_does(options, length):
    generator = torch.Generator().manual_seed(0)
    spectrum = torch.stft(torch.randn(2, 1000, generator=generator), return_complex=True, **options)
    masked = spectrum * torch.rand(spectrum.shape, generator=generator)
    for given in (masked, masked[0]):
        for more in [{}, {"return_complex": True}] if "onesided" in options else [{}]:
            try:
                right = torch.istft(given, length=length, **options, **more)
            except RuntimeError:  # The window does not cover that length, so no model can ask for it.
                assert length == 1100
                continue
            torch.testing.assert_close(istft(given, length=length, **options, **more), right, atol=1e-4, rtol=1e-4)
