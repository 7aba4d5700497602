"""A segmentation network: a ResNet-18 encoder and a feature-pyramid decoder."""

from torch import Tensor, nn
from torch.nn import functional

from bench_runner.models.nets.resnet import ResNetEncoder


def _refine(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))


def _resize(x: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(x, like.shape[-2:], mode="bilinear", align_corners=False)


class SegNet(nn.Module):
    """Returns logits at a quarter of the image's size."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.encoder = ResNetEncoder(18)
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in self.encoder.widths)
        self.levels = nn.ModuleList(_refine(width) for _ in self.encoder.widths)
        self.head = nn.Sequential(_refine(width), nn.Conv2d(width, num_classes, 1))

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [lateral(feature) for lateral, feature in zip(self.laterals, self.encoder(x), strict=True)]
        for level in reversed(range(len(pyramid) - 1)):
            pyramid[level] = pyramid[level] + _resize(pyramid[level + 1], pyramid[level])
        finest, *coarser = (refine(level) for refine, level in zip(self.levels, pyramid, strict=True))
        for level_output in coarser:
            finest = finest + _resize(level_output, finest)
        return self.head(finest)
