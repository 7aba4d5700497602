"""`data=hdf5`: images and their classes, as two arrays of an HDF5 file."""

from typing import Any

import h5py
import numpy
from PIL import Image

from bench_runner.core.errors import nearest
from bench_runner.data.items import Wanted
from bench_runner.data.sources.handles import process_handle
from bench_runner.data.sources.labelled_images import ClassifiedImages
from bench_runner.data.sources.spec import Hdf5Data
from bench_runner.data.splits import choose_split
from bench_runner.models.images.decoding import decode, with_channels
from bench_runner.status import DataError


def _open(path: str) -> Any:
    try:
        return h5py.File(path, "r", locking=False)  # Locking fails on many cluster file systems.
    except OSError as error:
        raise DataError(f"{path} cannot be read as HDF5. ({error})") from None


class Hdf5(ClassifiedImages):
    def __init__(self, config: Hdf5Data, wanted: Wanted) -> None:
        super().__init__(config, wanted)
        with _open(config.path) as file:
            groups = {name: [config.images] for name in file if isinstance(file.get(name), h5py.Group)}
            group = file[choose_split(groups, config.split, wanted, where=config.path) or "/"]
            images = self._array(group, config.images, key="images")
            labels = self._array(group, config.labels, key="labels")
            self._name = images.name
            self._labels = numpy.asarray(labels).reshape(-1)
            has_pixels = images.dtype == numpy.uint8 and (images.ndim == 3 or images.shape[3:] in ((1,), (3,), (4,)))
            has_files = images.ndim == 1 and images.dtype.kind in "OSV"
            if not (has_pixels or has_files):
                raise DataError(
                    f"{self._name} in {config.path} is {images.dtype} of shape {list(images.shape)}. "
                    "It should hold encoded files, or uint8 of shape [count, height, width, channels]."
                )
            if len(self._labels) != len(images) or self._labels.dtype.kind not in "iu" or (self._labels < 0).any():
                raise DataError(
                    f"{labels.name} in {config.path} should hold a class index for each of {len(images)} images."
                )
        self.check_classes(int(self._labels.max(initial=0)) + 1)

    def _array(self, group: Any, name: str, key: str) -> Any:
        """The array of that name. `key` is the key of the `data` section that names it."""
        if not isinstance(group.get(name), h5py.Dataset):
            raise DataError(f"{self.config.path} has no array {name}. Set data.{key}. {nearest(name, group)}")
        return group[name]

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, index: int) -> tuple[Image.Image, int]:
        where = f"{self._name}[{index}] in {self.config.path}"
        try:
            stored = process_handle(self.config.path, _open)[self._name][index]
        except OSError as error:
            raise DataError(f"{where} cannot be read. ({error})") from None
        if numpy.ndim(stored) < 2:
            image = decode(bytes(stored), where, self.channels)
        else:
            if stored.shape[2:] == (1,):  # Pillow takes a grey image without an axis of channels.
                stored = stored[..., 0]
            image = with_channels(Image.fromarray(stored), self.channels)
        return image, int(self._labels[index])


build = Hdf5
