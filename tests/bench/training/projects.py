"""Five unedited training programs, with data that suits two cores. The digits are drawn, and the text is WikiText's."""

import pickle
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy
from PIL import Image, ImageDraw, ImageFont

LIGHTNING = """\
import argparse
from pathlib import Path

import lightning
import numpy
import torch
from PIL import Image
from torch import nn


class Pictures(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.files = sorted(Path(folder).glob("*/*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        pixels = numpy.array(Image.open(file).convert("RGB").resize((32, 32)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, int(file.parent.name)


def block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [block(3, 32, 1), block(32, 64, 2), block(64, 64, 1), block(64, 128, 2), block(128, 128, 1)]
        self.net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int)
    lightning.seed_everything(3)
    training = torch.utils.data.DataLoader(Pictures("train"), batch_size=32, shuffle=True)
    validation = torch.utils.data.DataLoader(Pictures("val"), batch_size=32)
    trainer = lightning.Trainer(max_epochs=parser.parse_args().epochs, gradient_clip_val=1.0)
    trainer.fit(Classifier(), training, validation)
    trainer.save_checkpoint("last.ckpt")
"""
_NANO_GPT = (
    "train.py config/train_shakespeare_char.py --dataset=words --device=cpu --compile=False --eval_iters=10 "
    "--block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --dropout=0.0 --eval_interval=150"
)


@dataclass(frozen=True)
class Project:
    folder: str
    command: str  # {} is its length
    full_length: int  # for `tune`
    length: int  # that takes some 300 steps
    load: str | None  # Python that loads its checkpoint into the plain model, if it saves one


PROJECTS = {
    "mnist": Project(
        "mnist",
        "main.py --save-model --epochs {}",
        100,
        3,
        "import main; main.Net().load_state_dict(load('mnist_cnn.pt'))",
    ),
    "vae": Project("vae", "main.py --epochs {}", 1000, 6, None),
    "word_language_model": Project(
        "word_language_model",
        "main.py --data ../words --epochs {}",
        100,
        7,
        "import model; saved = load('model.pt'); "
        "model.RNNModel('LSTM', saved.ntoken, 200, 200, 2).load_state_dict(saved.state_dict())",
    ),
    "nanoGPT": Project(
        "nanoGPT",
        _NANO_GPT + " --max_iters={}",
        5000,
        300,
        "import model; saved = load('out-shakespeare-char/ckpt.pt'); "
        "model.GPT(model.GPTConfig(**saved['model_args'])).load_state_dict(saved['model'])",
    ),
    "Lightning": Project(
        "lightning_project",
        "train.py --epochs {}",
        100,
        4,
        "import train; train.Classifier.load_from_checkpoint('last.ckpt')",
    ),
}


def write(folder, examples_clone, nano_gpt_clone):
    ignored = shutil.ignore_patterns(".git", "assets")
    for name in ("mnist", "vae", "word_language_model"):
        shutil.copytree(Path(examples_clone, name), folder / name, ignore=ignored)
    shutil.copytree(nano_gpt_clone, folder / "nanoGPT", ignore=ignored)
    chance = numpy.random.default_rng(0)
    _write_mnist(folder / "data/MNIST/raw", chance)
    text = Path(examples_clone, "word_language_model/data/wikitext-2/valid.txt").read_text()
    _write_texts(folder, text)
    project = folder / "lightning_project"
    for split, count in {"train": 2400, "val": 160}.items():
        for number in range(count):
            file = project / split / str(number % 10) / f"{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            _digit(number % 10, chance).resize((96, 96)).save(file)
    (project / "train.py").write_text(LIGHTNING)


def _digit(digit, chance):
    picture = Image.fromarray(chance.integers(0, 90, (28, 28), dtype=numpy.uint8))
    font = ImageFont.load_default(int(chance.integers(14, 24)))
    ImageDraw.Draw(picture).text(tuple(chance.integers(10, 18, 2)), str(digit), 255, font, anchor="mm")
    return picture.rotate(chance.uniform(-35, 35))


def _write_mnist(folder, chance):
    folder.mkdir(parents=True)
    for split, count in {"train": 6400, "t10k": 512}.items():
        labels = chance.integers(0, 10, count, dtype=numpy.uint8)
        pixels = b"".join(_digit(label, chance).tobytes() for label in labels)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + pixels)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


def _write_texts(folder, text):
    lines = text.splitlines(keepends=True)
    (folder / "words").mkdir()
    for name, part in {"train": lines[:600], "valid": lines[600:660], "test": lines[660:720]}.items():
        (folder / "words" / f"{name}.txt").write_text("".join(part))
    letters, codes = numpy.unique(list(text), return_inverse=True)
    data = folder / "nanoGPT/data/words"
    data.mkdir()
    codes[:-50_000].astype(numpy.uint16).tofile(data / "train.bin")
    codes[-50_000:].astype(numpy.uint16).tofile(data / "val.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(letters)}))
