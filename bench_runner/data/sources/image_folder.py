"""`data=image_folder`: a folder of images for each class."""

from pathlib import Path

from PIL.Image import Image

from bench_runner.config.listing import list_folder
from bench_runner.data.items import Wanted
from bench_runner.data.sources.labelled_images import ClassifiedImages
from bench_runner.data.sources.spec import ImageFolderData
from bench_runner.models.images.decoding import decode


class ImageFolder(ClassifiedImages):
    def __init__(self, config: ImageFolderData, wanted: Wanted) -> None:
        super().__init__(config, wanted)
        self._images = self.label_images(list_folder(Path(config.path), wanted.with_dotted))

    def __len__(self) -> int:
        return len(self._images)

    def read(self, index: int) -> tuple[Image, int]:
        name, label = self._images[index]
        path = f"{self.config.path}/{name}"
        return decode(path, path, self.channels), label


build = ImageFolder
