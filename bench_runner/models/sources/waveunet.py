from bench_runner.experiment.model_config import AUDIO_SHAPE, WaveUNetModel
from bench_runner.models.model import Model
from bench_runner.models.nets.waveunet import WaveUNet
from bench_runner.models.tasks import Separation


def build(config: WaveUNetModel) -> Model:
    module = WaveUNet(config.width, config.depth, config.lstm_layers)
    return Model(module, Separation(config.loss), AUDIO_SHAPE, sample_rate=config.sample_rate)
