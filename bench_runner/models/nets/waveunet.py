"""A waveform U-Net for source separation, in the manner of Demucs v2."""

from torch import Tensor, nn
from torch.nn import functional

KERNEL, STRIDE = 8, 4


class Recurrent(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, layers, bidirectional=True)
        self.merge = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.merge(self.lstm(x.permute(2, 0, 1))[0])
        return x.permute(1, 2, 0)


class WaveUNet(nn.Module):
    """Maps a mix (batch, channels, time) of any length to (batch, sources, channels, time)."""

    def __init__(self, width: int, depth: int, lstm_layers: int, sources: int = 4, channels: int = 2) -> None:
        super().__init__()
        self.sources, self.channels = sources, channels
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        for level in range(depth):
            inner = width * 2**level
            self.encoder.append(
                nn.Sequential(
                    nn.Conv1d(inner // 2 if level else channels, inner, KERNEL, STRIDE),
                    nn.ReLU(),
                    nn.Conv1d(inner, 2 * inner, 1),
                    nn.GLU(dim=1),
                )
            )
            self.decoder.insert(
                0,
                nn.Sequential(
                    nn.Conv1d(inner, 2 * inner, 3, padding=1),
                    nn.GLU(dim=1),
                    nn.ConvTranspose1d(inner, inner // 2 if level else sources * channels, KERNEL, STRIDE),
                    nn.ReLU() if level else nn.Identity(),
                ),
            )
        self.middle = Recurrent(width * 2 ** (depth - 1), lstm_layers) if lstm_layers else nn.Identity()

    def padded_length(self, length: int) -> int:
        """The least length from `length` up that every strided convolution divides with nothing left."""
        for _ in self.encoder:
            length = max(1, -((KERNEL - length) // STRIDE) + 1)
        for _ in self.encoder:
            length = (length - 1) * STRIDE + KERNEL
        return length

    def forward(self, mix: Tensor) -> Tensor:
        length = mix.shape[-1]
        padding = self.padded_length(length) - length
        x = functional.pad(mix, (padding // 2, padding - padding // 2))
        skips = []
        for layer in self.encoder:
            x = layer(x)
            skips.append(x)
        x = self.middle(x)
        for layer in self.decoder:
            x = layer(x + skips.pop())
        return x.narrow(-1, padding // 2, length).unflatten(1, (self.sources, self.channels))
