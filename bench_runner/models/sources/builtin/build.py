"""Builds the models that come with bench-runner, whose networks are in `models/nets/`."""

from bench_runner.models.input_spec import audio, image
from bench_runner.models.model import Audio, Model
from bench_runner.models.nets.resnet import ResNet
from bench_runner.models.nets.segnet import SegNet
from bench_runner.models.nets.waveunet import WaveUNet
from bench_runner.models.sources.builtin.spec import ResNetModel, SegNetModel, WaveUNetModel
from bench_runner.models.tasks import Classification, Segmentation, Separation


def build_resnet(config: ResNetModel) -> Model:
    return Model(ResNet(config.depth, config.num_classes), Classification(), image())


def build_segnet(config: SegNetModel) -> Model:
    return Model(SegNet(config.width, config.num_classes), Segmentation(), image())


def build_waveunet(config: WaveUNetModel) -> Model:
    module = WaveUNet(config.width, config.depth, config.lstm_layers)
    signal = Audio(config.sample_rate, valid_length=lambda length: length, keeps_length=True)
    return Model(module, Separation(config.loss), audio(), audio=signal)
