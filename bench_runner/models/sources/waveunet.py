from bench_runner.models.model import Audio, Model
from bench_runner.models.nets.waveunet import WaveUNet
from bench_runner.models.tasks import Separation
from bench_runner.specs.inputs import audio
from bench_runner.specs.models import WaveUNetModel


def build(config: WaveUNetModel) -> Model:
    module = WaveUNet(config.width, config.depth, config.lstm_layers)
    return Model(
        module,
        Separation(config.loss),
        audio(),
        audio=Audio(config.sample_rate, valid_length=lambda length: length, keeps_length=True),
    )
