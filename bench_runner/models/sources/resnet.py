from bench_runner.models.model import Model
from bench_runner.models.nets.resnet import ResNet
from bench_runner.models.tasks import Classification
from bench_runner.specs.inputs import image
from bench_runner.specs.models import ResNetModel


def build(config: ResNetModel) -> Model:
    return Model(ResNet(config.depth, config.num_classes), Classification(), image())
