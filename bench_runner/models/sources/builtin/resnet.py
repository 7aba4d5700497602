from bench_runner.models.input_spec import image
from bench_runner.models.model import Model
from bench_runner.models.nets.resnet import ResNet
from bench_runner.models.sources.builtin.spec import ResNetModel
from bench_runner.models.tasks import Classification


def build(config: ResNetModel) -> Model:
    return Model(ResNet(config.depth, config.num_classes), Classification(), image())
