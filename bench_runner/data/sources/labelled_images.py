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
from bench_runner.data.left_out import left_out, names_with_suffix
from bench_runner.data.spec import FileData
from bench_runner.data.splits import WHOLE, best_named, folders_of, is_usual_split, within_split
from bench_runner.models.images import crops
from bench_runner.models.images.decoding import SUFFIXES
from bench_runner.status import DataError

_LEAST_AREA = 0.08  # as in ImageNet training


class Images(Items):
    """A data set whose items are an image's 8-bit pixels and a target."""

    has_one_input = True

    def __init__(self, config: FileData, wanted: Wanted) -> None:
        if len(wanted.shape) != 3:
            raise DataError(
                f"Images need a model that takes [batch, channels, height, width], not {list(wanted.shape)}."
            )
        self.config = config
        self.wanted = wanted
        self.channels, height, width = wanted.shape
        self.size = (width, height)
        self._normalise = Normaliser(wanted.preprocessing)

    def collate(self, items: list[tuple[Tensor, Any]]) -> Any:
        convert = Tensor.contiguous if self.config.collate == "uint8" else self._normalise
        return default_collate([(convert(pixels), target) for pixels, target in items])


class ClassifiedImages(Images):
    """Images with a class each. Training takes a random resized crop and a flip, and validation the centre."""

    sorted_classes: int | None = None  # the number of classes, if they are numbered by their order alone

    def transform(self, item: tuple[Image.Image, int], rng: random.Random) -> tuple[Tensor, Tensor]:
        image, label = item
        if not self.wanted.is_training:
            return pixels_of(centre_view(image, self.size, self.wanted.preprocessing)), torch.tensor(label)
        box = crops.random_box(image.size, self.size, _LEAST_AREA, rng)
        image = image.resize(self.size, Image.Resampling.BILINEAR, box)
        if rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return pixels_of(image), torch.tensor(label)

    def check_classes(self, count: int) -> None:
        if self.wanted.num_classes and count > self.wanted.num_classes:
            raise DataError(
                f"{self.config.path} has {count} classes, and the model {self.wanted.num_classes}. "
                f"Set model.num_classes={count}."
            )

    def label_images(self, listing: Listing) -> list[tuple[str, int]]:
        """The path and the class of each image in the split. Its folders are the classes."""
        config = self.config
        wanted = self.wanted
        paths = names_with_suffix(listing, SUFFIXES)
        if not paths:
            raise DataError(
                f"{config.path} holds no images. It should have a folder of them for each class, "
                f"in files that end in {', '.join(SUFFIXES)}."
            )
        wrapper = _wrapper_of(paths, config.split)
        unwrapped = [path.removeprefix(wrapper) for path in paths]
        split, names = within_split(unwrapped, config.split, wanted, where=config.path)
        in_classes = [name for name in names if "/" in name]  # A picture beside the class folders has no class.
        if not in_classes and wanted.needs_labels and not wanted.is_training:
            raise DataError(f"{config.path}/{split} has no folder for each class, so its images have no labels.")

        folders = {name.partition("/")[0] for name in in_classes}
        if split and folders:
            # A split that lacks some classes must still number the others as the training split does.
            training_folders = _training_classes(unwrapped)
            if folders <= training_folders:
                folders = training_folders
        classes = self._number_classes(sorted(folders))

        labels = {wrapper + split + name: classes.get(name.partition("/")[0], 0) for name in in_classes or names}
        for path in listing.broken:
            labels.pop(path, None)
        within = wrapper + split if split else ""
        for warning in left_out(listing, SUFFIXES, used=labels, within=(within,), why="An image is in no class folder"):
            wanted.warn(warning)
        return list(labels.items())

    def _number_classes(self, folders: list[str]) -> dict[str, int]:
        """The class of each folder: by the names of the model's classes, or else by the folders' order."""
        classes = _classes_by_name(folders, self.wanted.class_names, self.config.path)
        if classes:
            return classes
        self.check_classes(len(folders))
        self.sorted_classes = len(folders)
        return {folder: index for index, folder in enumerate(folders)}


def _training_classes(paths: list[str]) -> set[str]:
    """The folders within the training split."""
    splits = folders_of(paths)
    return {folder for split in best_named(splits, is_training=True) for folder in splits[split]}


def _classes_by_name(folders: list[str], class_names: Sequence[Sequence[str]], path: str) -> dict[str, int]:
    """The model's class for each folder. Empty unless every folder has the name of just one class."""
    indices_by_name: dict[str, set[int]] = defaultdict(set)
    for index, names in enumerate(class_names):
        for name in names:
            indices_by_name[_normalised(name)].add(index)
    classes = {}
    for folder in folders:
        indices = indices_by_name[_normalised(folder)]
        if len(indices) == 1:
            classes[folder] = min(indices)
    if len(classes) == len(folders):
        return classes
    # Numbering the folders by their order would give these a class that their names contradict.
    if any(folders.index(folder) != index for folder, index in classes.items()):
        unknown = next(folder for folder in folders if folder not in classes)
        raise DataError(f"{path} has the class {unknown}, which names none of the model's, or several. Rename it.")
    return {}


def _normalised(class_name: str) -> str:
    return re.sub(r"[\W_]+", " ", class_name).strip().casefold()


def _wrapper_of(paths: list[str], split: str | None) -> str:
    """The prefix of the one folder around everything that zipping or unpacking often adds. Empty if there is none."""
    top = paths[0].partition("/")[0]
    if split in (top, WHOLE) or is_usual_split(top):
        return ""
    holds_all = all(path.startswith(f"{top}/") and path.count("/") > 1 for path in paths)
    if holds_all:
        return f"{top}/"
    return ""
