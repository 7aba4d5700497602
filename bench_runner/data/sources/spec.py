"""The keys of each data set in this package."""

from typing import Annotated

from pydantic import AfterValidator

from bench_runner.config.roles import Role
from bench_runner.config.section import Count, Text
from bench_runner.data.spec import DataSpec, FileData
from bench_runner.models.spec import Arguments, check_target


class SyntheticData(DataSpec):
    implementation = "bench_runner.data.sources.synthetic:build"
    is_real = False
    items: Count = 1024
    """The length of an epoch. The items are seeded noise, made in advance."""


class ImageFolderData(FileData):
    tasks = ("classification", "generic")
    needs = ("PIL.Image",)
    implementation = "bench_runner.data.sources.image_folder:build"
    is_folder = True


class ZipData(FileData):
    tasks = ("classification", "generic")
    needs = ("PIL.Image",)
    implementation = "bench_runner.data.sources.zip:build"
    is_folder = False


class Hdf5Data(FileData):
    tasks = ("classification", "generic")
    needs = ("PIL.Image", "h5py")
    implementation = "bench_runner.data.sources.hdf5:build"
    is_folder = False
    images: Annotated[Text, Role.TEXT] = "images"
    """The array of encoded image files, or of 8-bit pixels with the channels last."""
    labels: Annotated[Text, Role.TEXT] = "labels"
    """The array of class indices."""


class SegmentationData(FileData):
    tasks = ("segmentation",)
    needs = ("PIL.Image",)
    implementation = "bench_runner.data.sources.segmentation_folder:build"
    is_folder = True
    images: Annotated[Text | None, Role.TEXT] = None
    """The subfolder of images. Default: `images`, `JPEGImages`, `leftImg8bit` or the like."""
    masks: Annotated[Text | None, Role.TEXT] = None
    """That of masks. Default: `masks`, `labels`, `annotations`, `SegmentationClass`, `gtFine` or the like."""


class CustomData(DataSpec):
    implementation = "bench_runner.data.sources.custom:build"
    target: Annotated[Annotated[Text, AfterValidator(check_target)], Role.TARGET]
    """The function or class that returns a Dataset, or any iterable of batches."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Its arguments, such as `+data.kwargs.size=224`."""
    path: Annotated[Text | None, Role.PINNED] = None
    """A folder or file that it is given as `path`, and that enters the signature."""


class ScriptData(DataSpec):
    implementation = "bench_runner.data.sources.script:build"
    recording: Annotated[Text, Role.FILE | Role.RUNS_CODE]
    """The file in the store that stands for a script's loader. [A command after `--`](../guides/scripts.md) sets it."""
