"""Writes a small data set in each format, which a model can learn in a few steps. It imports no torch."""

import io
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy

_IMAGES_IN_SPLIT = {"train": 64, "val": 16}
_COLOURS = {"blue": (40, 60, 220), "green": (40, 200, 60), "red": (220, 40, 40), "yellow": (230, 220, 40)}
_IMAGE_SIZE = 96
_TRACKS_IN_SPLIT = {"train": 4, "test": 3}
_TRACK_S = 4
_SAMPLE_RATE = 44100
_DATA_PY = '''"""A data set of your own: anything with __len__ and __getitem__, or any iterable."""

import torch


class Patches(torch.utils.data.Dataset):
    def __init__(self, size=64, training=True):
        self.size, self.count = size, 256 if training else 32

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = torch.randn(3, self.size, self.size, generator=torch.Generator().manual_seed(index))
        image[index % 3] += 1
        return image, index % 3
'''


@dataclass(frozen=True)
class _Picture:
    """A coloured disc on grey noise. The colour is its class."""

    split: str
    colour: str
    label: int
    file_name: str
    jpeg: bytes
    disc: numpy.ndarray  # true for each pixel of the disc

    @property
    def path(self) -> str:
        return f"{self.split}/{self.colour}/{self.file_name}"


def _draw_disc(colour: str, rng: numpy.random.Generator) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The pixels of a picture, and which of them are the disc."""
    rows, columns = numpy.ogrid[:_IMAGE_SIZE, :_IMAGE_SIZE]
    row, column = rng.integers(_IMAGE_SIZE // 3, 2 * _IMAGE_SIZE // 3, 2)
    radius = rng.integers(_IMAGE_SIZE // 3, _IMAGE_SIZE // 2)
    disc = numpy.hypot(rows - row, columns - column) < radius
    noise = rng.normal(0, 12, (_IMAGE_SIZE, _IMAGE_SIZE, 3))
    pixels = numpy.where(disc[..., None], _COLOURS[colour], 128) + noise
    return pixels.clip(0, 255).astype(numpy.uint8), disc


def _pictures() -> Iterator[_Picture]:
    """Yields the pictures of all splits, in the order of their paths."""
    from PIL import Image

    rng = numpy.random.default_rng(0)
    for split, count in _IMAGES_IN_SPLIT.items():
        for label, colour in enumerate(_COLOURS):
            for number in range(count // len(_COLOURS)):
                pixels, disc = _draw_disc(colour, rng)
                buffer = io.BytesIO()
                Image.fromarray(pixels).save(buffer, "JPEG")
                yield _Picture(split, colour, label, file_name=f"{number:03}.jpg", jpeg=buffer.getvalue(), disc=disc)


def _in_new_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_image_folder(path: Path) -> None:
    for picture in _pictures():
        _in_new_folder(path / picture.path).write_bytes(picture.jpeg)


def write_zip(path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for picture in _pictures():
            archive.writestr(picture.path, picture.jpeg)


def write_hdf5(path: Path) -> None:
    import h5py

    all_pictures = list(_pictures())
    with h5py.File(path, "w") as file:
        for split in _IMAGES_IN_SPLIT:
            pictures = [picture for picture in all_pictures if picture.split == split]
            file[f"{split}/labels"] = [picture.label for picture in pictures]
            encoded = file.create_dataset(f"{split}/images", (len(pictures),), h5py.vlen_dtype(numpy.uint8))
            for index, picture in enumerate(pictures):
                encoded[index] = numpy.frombuffer(picture.jpeg, numpy.uint8)


def write_segmentation_folder(path: Path) -> None:
    from PIL import Image

    palette = [0, 0, 0]  # for the background, which is class 0
    for rgb in _COLOURS.values():
        palette += rgb
    for picture in _pictures():
        name = Path(picture.split, f"{picture.colour}-{picture.file_name}")
        _in_new_folder(path / "images" / name).write_bytes(picture.jpeg)
        mask = Image.fromarray(picture.disc.astype(numpy.uint8) * (picture.label + 1))
        mask.putpalette(palette)
        mask.save(_in_new_folder(path / "masks" / name.with_suffix(".png")))


def write_stems(path: Path) -> None:
    """Writes tracks whose drums are bursts of noise, and whose other sources are a tone each."""
    import soundfile

    rng = numpy.random.default_rng(0)
    seconds = numpy.arange(_TRACK_S * _SAMPLE_RATE) / _SAMPLE_RATE
    for split, count in _TRACKS_IN_SPLIT.items():
        for number in range(count):
            frequencies = rng.uniform(1, 1.5, 3) * (60, 400, 1200)
            tones = numpy.sin(2 * numpy.pi * numpy.outer(frequencies, seconds))
            beats = rng.normal(0, 1, len(seconds)) * numpy.exp(-20 * (seconds % 0.5))
            for source, signal in zip(("drums", "bass", "other", "vocals"), (beats, *tones), strict=True):
                file = _in_new_folder(path / split / f"track {number}" / f"{source}.wav")
                channel_gains = rng.uniform(0.6, 1, 2)
                soundfile.write(file, 0.15 * numpy.outer(signal, channel_gains), _SAMPLE_RATE)


def write_custom(path: Path) -> None:
    path.write_text(_DATA_PY)


@dataclass(frozen=True)
class Format:
    """The sample of one kind of data set."""

    name: str  # of its file or folder
    write: Callable[[Path], None]
    needs: tuple[str, ...] = ()  # the modules that writing it takes
    model: str = "model=resnet18 chunk_size=64"  # the overrides for a model that suits it


FORMATS = {
    "image_folder": Format("images", write_image_folder, needs=("PIL",)),
    "zip": Format("images.zip", write_zip, needs=("PIL",)),
    "hdf5": Format("images.h5", write_hdf5, needs=("PIL", "h5py")),
    "segmentation_folder": Format(
        "segmentation", write_segmentation_folder, needs=("PIL",), model="model=segnet chunk_size=64"
    ),
    "stems": Format("stems", write_stems, needs=("soundfile",), model="model=waveunet chunk_size=0.25s"),
    "custom": Format("data.py", write_custom),
}
