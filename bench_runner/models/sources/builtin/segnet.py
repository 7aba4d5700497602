from bench_runner.models.input_spec import image
from bench_runner.models.model import Model
from bench_runner.models.nets.segnet import SegNet
from bench_runner.models.sources.builtin.spec import SegNetModel
from bench_runner.models.tasks import Segmentation


def build(config: SegNetModel) -> Model:
    return Model(SegNet(config.width, config.num_classes), Segmentation(), image())
