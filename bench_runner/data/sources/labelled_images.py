"""What the image data sets share: crops, flips and collating, and classes from folder names."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from bench_runner.config.listing import Listing
from bench_runner.data.image_file import Normaliser, centre_view, pixels_of
from bench_runner.data.items import Items, Wanted
from bench_runner.data.left_out import left_out, of_kind
from bench_runner.data.spec import FileData
from bench_runner.data.splits import WHOLE, best_named, folders_of, is_usual_split, within_split
from bench_runner.models import crops
from bench_runner.models.pictures import SUFFIXES
from bench_runner.status import DataError

_LEAST_AREA = 0.08  # as in ImageNet training


class Images(Items):
    """An item is 8-bit pixels and a target."""

    has_one_input = True

    def __init__(self, config: FileData, wanted: Wanted) -> None:
        if len(wanted.shape) != 3:
            raise DataError(
                f"Images need a model that takes [batch, channels, height, width], not {list(wanted.shape)}."
            )
        self.config, self.wanted = config, wanted
        self.channels, self.size = wanted.shape[0], (wanted.shape[2], wanted.shape[1])
        self._normalise = Normaliser(wanted.preprocessing)

    def collate(self, items: list[tuple[Tensor, Any]]) -> Any:
        convert = Tensor.contiguous if self.config.collate == "uint8" else self._normalise
        return default_collate([(convert(pixels), target) for pixels, target in items])


class ClassifiedImages(Images):
    """In training, a random resized crop and a flip. In validation, the centre."""

    sorted_classes: int | None = None  # their number, if they are numbered by their order alone

    def transform(self, item: tuple[Image.Image, int], chance: random.Random) -> tuple[Tensor, Tensor]:
        image, label = item
        if not self.wanted.is_training:
            return pixels_of(centre_view(image, self.size, self.wanted.preprocessing)), torch.tensor(label)
        box = crops.random_box(image.size, self.size, _LEAST_AREA, chance)
        image = image.resize(self.size, Image.Resampling.BILINEAR, box)
        if chance.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return pixels_of(image), torch.tensor(label)

    def check_classes(self, count: int) -> None:
        if self.wanted.num_classes and count > self.wanted.num_classes:
            raise DataError(
                f"{self.config.path} has {count} classes, and the model {self.wanted.num_classes}. "
                f"Set model.num_classes={count}."
            )

    def classify(self, listing: Listing) -> list[tuple[str, int]]:
        """Each image's path and class. Classes are the folders of its split, by the model's names or in order."""
        config, wanted = self.config, self.wanted
        if not (images := of_kind(listing, SUFFIXES)):
            raise DataError(
                f"{config.path} holds no images. It should have a folder of them for each class, "
                f"in files that end in {', '.join(SUFFIXES)}."
            )
        wrapper = _wrapper_of(images, config.split)
        inner = [name.removeprefix(wrapper) for name in images]
        split, images = within_split(inner, config.split, wanted.is_training, config.path, wanted.warn)
        in_classes = [name for name in images if "/" in name]  # A picture beside the class folders has no class.
        if not in_classes and wanted.needs_labels and not wanted.is_training:
            raise DataError(f"{config.path}/{split} has no folder for each class, so its images have no labels.")
        own = {name.partition("/")[0] for name in in_classes}
        # A split that lacks some classes must still number the others as the training split does.
        splits = folders_of(inner) if split else {}
        trained = {folder for name in best_named(splits, is_training=True) for folder in splits[name]}
        folders = sorted(trained if own <= trained and own else own)
        if not (classes := _by_name(folders, wanted.class_names, config.path)):
            self.check_classes(len(folders))
            classes, self.sorted_classes = {folder: index for index, folder in enumerate(folders)}, len(folders)
        labels = {wrapper + split + name: classes.get(name.partition("/")[0], 0) for name in in_classes or images}
        for name in listing.broken:
            labels.pop(name, None)
        within = (wrapper + split if split else "",)
        for warning in left_out(listing, SUFFIXES, labels, within, "An image is in no class folder"):
            wanted.warn(warning)
        return list(labels.items())


def _by_name(folders: list[str], class_names: Sequence[Sequence[str]], path: str) -> dict[str, int]:
    """The model's class for each folder. Empty unless every folder has the name of just one."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", " ", name).strip().casefold()

    indices: dict[str, set[int]] = defaultdict(set)
    for index, names in enumerate(class_names):
        for name in names:
            indices[plain(name)].add(index)
    found = {folder: min(own) for folder in folders if len(own := indices[plain(folder)]) == 1}
    if len(found) == len(folders):
        return found
    if any(folders.index(folder) != index for folder, index in found.items()):
        unknown = next(folder for folder in folders if folder not in found)
        raise DataError(f"{path} has the class {unknown}, which names none of the model's, or several. Rename it.")
    return {}


def _wrapper_of(names: list[str], split: str | None) -> str:
    """The one folder around everything that zipping or unpacking often adds."""
    top = names[0].partition("/")[0]
    if split in (top, WHOLE) or is_usual_split(top):
        return ""
    return f"{top}/" if all(name.startswith(f"{top}/") and name.count("/") > 1 for name in names) else ""
