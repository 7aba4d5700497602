from bench_runner.models.input_spec import audio
from bench_runner.models.model import Audio, Model
from bench_runner.models.nets.waveunet import WaveUNet
from bench_runner.models.sources.builtin.spec import WaveUNetModel
from bench_runner.models.tasks import Separation


def build(config: WaveUNetModel) -> Model:
    module = WaveUNet(config.width, config.depth, config.lstm_layers)
    return Model(
        module,
        Separation(config.loss),
        audio(),
        audio=Audio(config.sample_rate, valid_length=lambda length: length, keeps_length=True),
    )
