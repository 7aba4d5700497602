"""Model-written sentences, and synthetic speech of them from espeak-ng."""

import random
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")

_WHO = [
    *("The new manager", "My older brother", "A woman from the village", "Our history teacher", "The bus driver"),
    *("One of the nurses", "Her best friend", "The man next door", "A young musician", "The head of the team"),
]
_DID = [
    *("ordered twelve cups of coffee", "forgot to lock the garden gate", "explained the rules of the game"),
    *("sold an old piano", "took a photograph of the river", "asked for a second opinion", "repaired the roof"),
    *("read the whole report", "invited everyone to dinner", "carried two heavy boxes upstairs"),
]
_WHEN = [
    *("yesterday", "on the first day of spring", "just before midnight", "while we were waiting outside"),
    *("although nobody had asked for it", "during the long winter holidays", "as soon as the rain had stopped"),
    *("at half past seven", "without saying a word", "because the weather was so good"),
]


def sentences(count, part):
    """Returns texts of one to three sentences. Parts 0 and 1 share no sentence."""
    chance = random.Random(0)
    whole = [f"{who} {did} {when}." for who, did, when in product(_WHO, _DID, _WHEN)]
    chance.shuffle(whole)
    own = iter(whole[part::2])
    return [" ".join(next(own) for _ in range((1, 1, 2, 1, 3)[index % 5])) for index in range(count)]


def write_speech(folder, texts):
    """Writes a recording and a transcript of each text, and returns the recordings."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for index, text in enumerate(texts):
        file = folder / f"{index:03}.wav"
        voice = ("en-us", "en-gb")[index % 2]
        subprocess.run(["espeak-ng", "-v", voice, "-s", str(140 + 10 * (index % 3)), "-w", file, text], check=True)
        file.with_suffix(".txt").write_text(text)
        files.append(file)
    return files
