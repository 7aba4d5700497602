"""Images and masks that are paired by name, in folders of their own or in the layout of Cityscapes."""

import random
import re
from itertools import chain
from pathlib import Path, PurePosixPath

import numpy
import torch
from PIL import Image
from torch import Tensor

from bench_runner.config.listing import list_folder
from bench_runner.data.image_file import pixels_of
from bench_runner.data.items import Wanted
from bench_runner.data.left_out import left_out, of_kind
from bench_runner.data.sources.labelled_images import Images
from bench_runner.data.spec import SegmentationData
from bench_runner.data.splits import within_split
from bench_runner.models import crops
from bench_runner.models.pictures import SUFFIXES, decode, opened
from bench_runner.models.tasks import IGNORED_LABEL
from bench_runner.status import DataError

_FOLDERS = {
    "images": ("images", "image", "imgs", "img", "jpegimages", "leftimg8bit", "img_dir"),
    "masks": ("masks", "mask", "labels", "segmentationclass", "gtfine", "annotations", "ann_dir"),
}
_ENDINGS = re.compile(r"(_leftImg8bit|_gtFine_labelIds|[_-](mask|label|seg|gt))$")
_OTHER_CITYSCAPES = re.compile(r"_gtFine_(?!labelIds)")
_LEAST_AREA = 0.25

# Cityscapes' ids of the 19 classes that it is scored on, in the order of their training ids.
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_CITYSCAPES = numpy.full(256, IGNORED_LABEL, numpy.uint8)
_CITYSCAPES[list(_CITYSCAPES_IDS)] = range(len(_CITYSCAPES_IDS))


class SegmentationFolder(Images):
    """In training, a random resized crop and a flip of both. In validation, both are resized whole."""

    def __init__(self, config: SegmentationData, wanted: Wanted) -> None:
        super().__init__(config, wanted)
        listing = list_folder(Path(config.path), wanted.with_dotted)
        names = of_kind(listing, SUFFIXES)
        self._split = config.split
        outer = ""
        if not self._folder_of("images", config.images, names):  # The splits may lie above the two folders.
            outer, names = within_split(names, config.split, wanted.is_training, config.path, wanted.warn)
            self._split = None
        (of_images, images), (of_masks, masks) = (
            self._by_name(kind, getattr(config, kind), names, outer) for kind in _FOLDERS
        )
        broken = set(listing.broken)
        pairs = [(path, masks[key]) for key, path in images.items() if key in masks and not {path, masks[key]} & broken]
        self._pairs = [(f"{config.path}/{image}", f"{config.path}/{mask}") for image, mask in pairs]
        is_voc = "SegmentationClass" in of_masks.split("/")  # which has masks for only some of its images
        if (alone := [path for key, path in images.items() if key not in masks]) and not (is_voc and self._pairs):
            raise DataError(
                f"{len(alone)} of {len(images)} images have no mask of their name, such as {config.path}/{alone[0]}."
            )
        used = {*chain.from_iterable(pairs), *filter(_OTHER_CITYSCAPES.search, listing.files)}
        for warning in left_out(listing, SUFFIXES, used, (of_images, of_masks), "A file is in no image and mask pair"):
            wanted.warn(warning)

    @staticmethod
    def _folder_of(kind: str, given: str | None, names: list[str]) -> str | None:
        if given:
            return given.strip("/") if any(name.startswith(given.strip("/") + "/") for name in names) else None
        folders = {name.partition("/")[0].lower(): name.partition("/")[0] for name in names if "/" in name}
        return next((folders[name] for name in _FOLDERS[kind] if name in folders), None)

    def _by_name(self, kind: str, given: str | None, names: list[str], outer: str) -> tuple[str, dict[str, str]]:
        """The folder that is read and its files, all relative to the data set."""
        if not (folder := self._folder_of(kind, given, names)):
            raise DataError(f"{self.config.path} has no folder {given or kind} of image files. Set data.{kind}.")
        where = f"{self.config.path}/{outer}{folder}"
        inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
        split, own = within_split(inside, self._split, self.wanted.is_training, where, self.wanted.warn)
        prefix = f"{outer}{folder}/{split}"
        return prefix, {_ENDINGS.sub("", str(PurePosixPath(name).with_suffix(""))): prefix + name for name in own}

    def __len__(self) -> int:
        return len(self._pairs)

    def read(self, index: int) -> tuple[Image.Image, Image.Image]:
        image_path, mask_path = self._pairs[index]
        mask = Image.fromarray(self._labels(mask_path))
        image = decode(image_path, image_path, self.channels, is_turned_upright=False)
        if image.size != mask.size:  # The mask may have been drawn on the photograph as it is shown.
            image = decode(image_path, image_path, self.channels)
        if image.size != mask.size:
            raise DataError(f"{mask_path} is {mask.width}x{mask.height}, and its image {image.width}x{image.height}.")
        return image, mask

    def _labels(self, path: str) -> numpy.ndarray:
        with opened(path, path) as file:
            labels, is_palette = numpy.asarray(file), file.mode == "P"  # A palette's indices are the classes.
        if labels.ndim == 3:
            if labels.shape[2] > 2 and (labels[..., :3] != labels[..., :1]).any():
                raise DataError(f"{path} holds colours, not class indices. Save it as a grey or palette PNG.")
            labels = labels[..., 0]
        if labels.dtype.kind in "if" and (wrong := labels[(labels < 0) | (labels != labels.round())]).size:
            raise DataError(f"{path} holds {wrong[0]:g}, which is no class index. Mark what to ignore with 255.")
        classes = self.wanted.num_classes
        if "_gtFine_labelIds." in path:
            labels = _CITYSCAPES[labels]
        elif classes == 2 and not is_palette and not (labels == 1).any():
            labels = numpy.where(labels == 255, 1, labels)  # black and white
        if classes and (beyond := labels[(labels >= classes) & (labels != IGNORED_LABEL)]).size:
            raise DataError(f"{path} has the class {beyond.max()}, and model.num_classes is {classes}.")
        return labels.astype(numpy.uint8 if labels.dtype.itemsize == 1 else numpy.int32, copy=False)

    def transform(self, item: tuple[Image.Image, Image.Image], chance: random.Random) -> tuple[Tensor, Tensor]:
        image, mask = item
        box = crops.random_box(image.size, self.size, _LEAST_AREA, chance) if self.wanted.is_training else None
        image = image.resize(self.size, Image.Resampling.BILINEAR, box)
        mask = mask.resize(self.size, Image.Resampling.NEAREST, box)
        if self.wanted.is_training and chance.random() < 0.5:
            image, mask = (one.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for one in (image, mask))
        labels = torch.from_numpy(numpy.array(mask))
        return pixels_of(image), labels if self.config.collate == "uint8" else labels.long()


build = SegmentationFolder
