"""`data=zip`: an image folder in a zip archive."""

import zipfile
import zlib

from PIL.Image import Image

from bench_runner.config.listing import list_archive, members_of
from bench_runner.data.items import Wanted
from bench_runner.data.sources.handles import process_handle
from bench_runner.data.sources.labelled_images import ClassifiedImages
from bench_runner.data.sources.spec import ZipData
from bench_runner.models.images.decoding import decode
from bench_runner.status import DataError


class Zip(ClassifiedImages):
    def __init__(self, config: ZipData, wanted: Wanted) -> None:
        super().__init__(config, wanted)
        try:
            with zipfile.ZipFile(config.path) as archive:
                self._members = members_of(archive)
        except zipfile.BadZipFile:
            raise DataError(f"{config.path} is not a zip archive.") from None
        self._images = self.label_images(list_archive(self._members, wanted.with_dotted))

    def __len__(self) -> int:
        return len(self._images)

    def read(self, index: int) -> tuple[Image, int]:
        name, label = self._images[index]
        where = f"{name} in {self.config.path}"
        try:
            content = process_handle(self.config.path, zipfile.ZipFile).read(self._members[name])
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise DataError(f"{where} cannot be unpacked: {error}.") from None
        return decode(content, where, self.channels), label


build = Zip
