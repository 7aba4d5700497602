"""`data=segmentation_folder`: images and masks that are paired by name, in two folders or as in Cityscapes."""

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
from bench_runner.data.left_out import left_out, names_with_suffix
from bench_runner.data.sources.labelled_images import Images
from bench_runner.data.sources.spec import SegmentationData
from bench_runner.data.splits import within_split
from bench_runner.models.images import crops
from bench_runner.models.images.decoding import SUFFIXES, decode, opened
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
    """Images with their masks. Training takes a random resized crop and a flip of both, and validation resizes them."""

    def __init__(self, config: SegmentationData, wanted: Wanted) -> None:
        super().__init__(config, wanted)
        listing = list_folder(Path(config.path), wanted.with_dotted)
        names = names_with_suffix(listing, SUFFIXES)
        # The splits lie either within the folders of images and masks, or above them.
        outer_split = ""
        self._inner_split = config.split
        if not _find_folder("images", config.images, names):
            outer_split, names = within_split(names, config.split, wanted, where=config.path)
            self._inner_split = None
        image_folder, images = self._files_by_key("images", config.images, names, outer_split)
        mask_folder, masks = self._files_by_key("masks", config.masks, names, outer_split)

        broken = set(listing.broken)
        pairs = [(image, masks[key]) for key, image in images.items() if key in masks]
        pairs = [pair for pair in pairs if broken.isdisjoint(pair)]
        self._pairs = [(f"{config.path}/{image}", f"{config.path}/{mask}") for image, mask in pairs]
        unpaired = [image for key, image in images.items() if key not in masks]
        is_voc = "SegmentationClass" in mask_folder.split("/")  # which has masks for only some of its images
        if unpaired and not (is_voc and pairs):
            raise DataError(
                f"{len(unpaired)} of {len(images)} images have no mask of their name, "
                f"such as {config.path}/{unpaired[0]}."
            )
        used = {*chain.from_iterable(pairs), *filter(_OTHER_CITYSCAPES.search, listing.files)}
        why = "A file is in no image and mask pair"
        for warning in left_out(listing, SUFFIXES, used=used, within=(image_folder, mask_folder), why=why):
            wanted.warn(warning)

    def _files_by_key(
        self, kind: str, configured: str | None, names: list[str], outer_split: str
    ) -> tuple[str, dict[str, str]]:
        """The folder of the images or of the masks, and its files by the key that pairs them.

        All paths are relative to the data set.
        """
        folder = _find_folder(kind, configured, names)
        if not folder:
            raise DataError(f"{self.config.path} has no folder {configured or kind} of image files. Set data.{kind}.")
        inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
        where = f"{self.config.path}/{outer_split}{folder}"
        inner_split, files = within_split(inside, self._inner_split, self.wanted, where)
        prefix = f"{outer_split}{folder}/{inner_split}"
        return prefix, {_pairing_key(file): prefix + file for file in files}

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
        """The class of each pixel of a mask."""
        with opened(path, path) as file:
            labels = numpy.asarray(file)
            is_palette = file.mode == "P"  # A palette's indices are the classes.
        if labels.ndim == 3:
            if labels.shape[2] > 2 and (labels[..., :3] != labels[..., :1]).any():
                raise DataError(f"{path} holds colours, not class indices. Save it as a grey or palette PNG.")
            labels = labels[..., 0]
        if labels.dtype.kind in "if":
            invalid = labels[(labels < 0) | (labels != labels.round())]
            if invalid.size:
                raise DataError(f"{path} holds {invalid[0]:g}, which is no class index. Mark what to ignore with 255.")
        classes = self.wanted.num_classes
        if "_gtFine_labelIds." in path:
            labels = _CITYSCAPES[labels]
        elif classes == 2 and not is_palette and not (labels == 1).any():
            labels = numpy.where(labels == 255, 1, labels)  # black and white
        if classes:
            beyond = labels[(labels >= classes) & (labels != IGNORED_LABEL)]
            if beyond.size:
                raise DataError(f"{path} has the class {beyond.max()}, and model.num_classes is {classes}.")
        return labels.astype(numpy.uint8 if labels.dtype.itemsize == 1 else numpy.int32, copy=False)

    def transform(self, item: tuple[Image.Image, Image.Image], rng: random.Random) -> tuple[Tensor, Tensor]:
        image, mask = item
        box = None
        if self.wanted.is_training:
            box = crops.random_box(image.size, self.size, _LEAST_AREA, rng)
        image = image.resize(self.size, Image.Resampling.BILINEAR, box)
        mask = mask.resize(self.size, Image.Resampling.NEAREST, box)
        if self.wanted.is_training and rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            mask = mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        labels = torch.from_numpy(numpy.array(mask))
        if self.config.collate != "uint8":
            labels = labels.long()
        return pixels_of(image), labels


def _find_folder(kind: str, configured: str | None, names: list[str]) -> str | None:
    """The folder of `images` or `masks` that holds any of the files: the configured one, or one of a usual name."""
    if configured:
        folder = configured.strip("/")
        if any(name.startswith(f"{folder}/") for name in names):
            return folder
        return None
    top_folders = (name.partition("/")[0] for name in names if "/" in name)
    by_lower_case = {folder.lower(): folder for folder in top_folders}
    return next((by_lower_case[usual] for usual in _FOLDERS[kind] if usual in by_lower_case), None)


def _pairing_key(file: str) -> str:
    """What an image's path and its mask's have in common."""
    return _ENDINGS.sub("", str(PurePosixPath(file).with_suffix("")))


build = SegmentationFolder
