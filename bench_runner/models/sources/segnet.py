from bench_runner.models.model import Model
from bench_runner.models.nets.segnet import SegNet
from bench_runner.models.tasks import Segmentation
from bench_runner.specs.inputs import image
from bench_runner.specs.models import SegNetModel


def build(config: SegNetModel) -> Model:
    return Model(SegNet(config.width, config.num_classes), Segmentation(), image())
