"""Real photographs and sentences, and a pretrained text encoder to give them to."""

import random
import re
from pathlib import Path

import torch

RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "motorcycle_right.png",
    "rocket.jpg",
)
TOKENS = 64


def write_photographs(folder, views=40):
    """Parts of the colour photographs that scikit-image ships, in a folder for each."""
    import skimage.data
    from PIL import Image

    chance = random.Random(0)
    for name in PHOTOGRAPHS:
        picture = Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB")
        (own := Path(folder, name.partition(".")[0])).mkdir(parents=True)
        for view in range(views):
            side = round(min(picture.size) * chance.uniform(0.7, 1))
            left, top = (chance.randint(0, whole - side) for whole in picture.size)
            picture.crop((left, top, left + side, top + side)).save(own / f"{view}.jpg", quality=95)
    return folder


def encoder():
    import transformers

    return transformers.AutoModel.from_pretrained(MINILM)


def sentences(count=256):
    """From Python's language reference."""
    from pydoc_data.topics import topics

    import transformers

    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{60,200}\.", text)))[:count]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokens = tokenizer(found, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    return torch.utils.data.TensorDataset(tokens["input_ids"], tokens["attention_mask"])


def on_sentences():
    ids = f"input_ids:{{shape:[batch,{TOKENS}],dtype:int64,high:30000}}"
    mask = f"attention_mask:{{shape:[batch,{TOKENS}],dtype:int64,fill:1}}"
    model = ["model=custom", f"model.target={__file__}:encoder", f"model.input={{{ids},{mask}}}"]
    return [*model, "data=custom", f"data.target={__file__}:sentences"]


def write_lines(file, count, part):
    """Paragraphs and sentences of Python's language reference, of very different lengths.

    Parts 0 and 1 have other texts, and are the same mix: their lines of one number have about the same length.
    """
    from pydoc_data.topics import topics

    paragraphs = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    prose = sorted(text for text in paragraphs if re.fullmatch(r"[A-Z][^|=>]{15,900}\.", text))
    chance = random.Random(0)
    chance.shuffle(prose)
    lines = [text if chance.random() < 0.3 else text.partition(". ")[0] for text in prose]
    by_length = sorted(dict.fromkeys(lines), key=len)
    pairs = list(zip(by_length[::2], by_length[1::2], strict=False))
    lines = [pair[part] for pair in chance.sample(pairs, count)]
    Path(file).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return file


def write_scenes(folder, count, part):
    """Views of scikit-image's photographs with many ratios of width to height. Each part has other views."""
    import skimage.data
    from PIL import Image

    chance = random.Random(part)
    Path(folder).mkdir(parents=True)
    for number in range(count):
        name = PHOTOGRAPHS[number % len(PHOTOGRAPHS)]
        picture = Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB")
        width, height = (round(side * chance.uniform(0.65, 1)) for side in picture.size)
        left = chance.randint(0, picture.width - width)
        top = chance.randint(0, picture.height - height)
        picture.crop((left, top, left + width, top + height)).save(Path(folder, f"{number}.jpg"), quality=95)
    return folder
