from bench_runner.experiment.model_config import IMAGE_SHAPE, SegNetModel
from bench_runner.models.model import Model
from bench_runner.models.nets.segnet import SegNet
from bench_runner.models.tasks import Segmentation


def build(config: SegNetModel) -> Model:
    return Model(SegNet(config.width, config.num_classes), Segmentation(), IMAGE_SHAPE)
