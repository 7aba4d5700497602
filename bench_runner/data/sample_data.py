"""Writes a small data set in each format, which a model can learn in a few steps. It imports no torch."""

import io
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy

_SPLITS = {"train": 64, "val": 16}
_COLOURS = {"blue": (40, 60, 220), "green": (40, 200, 60), "red": (220, 40, 40), "yellow": (230, 220, 40)}
_SIDE = 96
_RATE, _TRACK_S, _TRACKS = 44100, 4, {"train": 4, "test": 3}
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


def _scene(label: int, chance: numpy.random.Generator) -> tuple[numpy.ndarray, numpy.ndarray]:
    """A coloured disc on grey noise, and where it is."""
    rows, columns = numpy.ogrid[:_SIDE, :_SIDE]
    row, column = chance.integers(_SIDE // 3, 2 * _SIDE // 3, 2)
    disc = numpy.hypot(rows - row, columns - column) < chance.integers(_SIDE // 3, _SIDE // 2)
    pixels = numpy.where(disc[..., None], list(_COLOURS.values())[label], 128) + chance.normal(0, 12, (_SIDE, _SIDE, 3))
    return pixels.clip(0, 255).astype(numpy.uint8), disc


def _images() -> Iterator[tuple[str, int, bytes, numpy.ndarray]]:
    """Each one's path, class, JPEG file and disc, in the order of their paths."""
    from PIL import Image

    chance = numpy.random.default_rng(0)
    for split, count in _SPLITS.items():
        for label, colour in enumerate(_COLOURS):
            for number in range(count // len(_COLOURS)):
                pixels, disc = _scene(label, chance)
                Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
                yield f"{split}/{colour}/{number:03}.jpg", label, file.getvalue(), disc


def _in_new_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_image_folder(path: Path) -> None:
    for name, _, content, _ in _images():
        _in_new_folder(path / name).write_bytes(content)


def write_zip(path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, _, content, _ in _images():
            archive.writestr(name, content)


def write_hdf5(path: Path) -> None:
    import h5py

    images = list(_images())
    with h5py.File(path, "w") as file:
        for split in _SPLITS:
            own = [(label, content) for name, label, content, _ in images if name.startswith(split)]
            file[f"{split}/labels"] = [label for label, _ in own]
            encoded = file.create_dataset(f"{split}/images", (len(own),), h5py.vlen_dtype(numpy.uint8))
            for index, (_, content) in enumerate(own):
                encoded[index] = numpy.frombuffer(content, numpy.uint8)


def write_segmentation_folder(path: Path) -> None:
    from PIL import Image

    for name, label, content, disc in _images():
        split, colour, file = name.split("/")
        _in_new_folder(path / "images" / split / f"{colour}-{file}").write_bytes(content)
        mask = Image.fromarray(disc.astype(numpy.uint8) * (label + 1))
        mask.putpalette([0, 0, 0, *(part for own in _COLOURS.values() for part in own)])
        mask.save(_in_new_folder(path / "masks" / split / f"{colour}-{file}").with_suffix(".png"))


def write_stems(path: Path) -> None:
    import soundfile

    chance, seconds = numpy.random.default_rng(0), numpy.arange(_TRACK_S * _RATE) / _RATE
    for split, count in _TRACKS.items():
        for number in range(count):
            tones = numpy.sin(2 * numpy.pi * numpy.outer(chance.uniform(1, 1.5, 3) * (60, 400, 1200), seconds))
            beats = chance.normal(0, 1, len(seconds)) * numpy.exp(-20 * (seconds % 0.5))
            for source, signal in zip(("drums", "bass", "other", "vocals"), (beats, *tones), strict=True):
                file = _in_new_folder(path / split / f"track {number}" / f"{source}.wav")
                soundfile.write(file, 0.15 * numpy.outer(signal, chance.uniform(0.6, 1, 2)), _RATE)


def write_custom(path: Path) -> None:
    path.write_text(_DATA_PY)


# Each format's name within the folder, the modules that it needs, its writer, and a model that suits it.
FORMATS: dict[str, tuple[str, tuple[str, ...], Callable[[Path], None], str]] = {
    "image_folder": ("images", ("PIL",), write_image_folder, "model=resnet18 chunk_size=64"),
    "zip": ("images.zip", ("PIL",), write_zip, "model=resnet18 chunk_size=64"),
    "hdf5": ("images.h5", ("PIL", "h5py"), write_hdf5, "model=resnet18 chunk_size=64"),
    "segmentation_folder": ("segmentation", ("PIL",), write_segmentation_folder, "model=segnet chunk_size=64"),
    "stems": ("stems", ("soundfile",), write_stems, "model=waveunet chunk_size=0.25s"),
    "custom": ("data.py", (), write_custom, "model=resnet18 chunk_size=64"),
}
