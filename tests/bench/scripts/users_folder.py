"""A user's folder with seven unedited programs and their inputs. The separators' checkpoints have made-up weights."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import soundfile
import torch
import yaml

from bench_runner.verify.checks.weights import check_generator, reveal
from tests import real_samples

RATE = 44100
CLASSIFY = """\
import csv
import sys

from transformers import pipeline

classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
with open(sys.argv[1]) as lines, open("labels.csv", "w", newline="") as file:
    table = csv.writer(file)
    for line in lines:
        (answer,) = classify(line.strip())
        table.writerow([answer["label"], answer["score"]])
"""
EMBED = """\
import sys
from pathlib import Path

import numpy
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
vectors = model.encode(Path(sys.argv[1]).read_text().splitlines())
numpy.save("vectors.npy", vectors)
print(vectors.shape)
"""
_MSST = "--model_type mdx23c --config_path mdx23c.yaml --start_check_point mdx23c.ckpt --store_dir stems --force_cpu"
INFERRING = {  # {} is the input: `seen` or `unseen`
    "pipeline": "python classify.py {}.txt",
    "sentence-transformers": "python embed.py {}-corpus.txt",
    "Demucs": "demucs --repo checkpoints -n mine --float32 {}/song.wav",
    "MSST": f"python msst/inference.py {_MSST} --input_folder {{}}",
}
_AS_BEFORE_TORCH_2_6 = "env TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"  # It loads a NumPy array.
TRAINING = {
    "word_language_model": "python examples/word_language_model/main.py --data words --epochs 40",
    "time_sequence_prediction": f"{_AS_BEFORE_TORCH_2_6} python examples/time_sequence_prediction/train.py",
    "regression": "python examples/regression/main.py",
}


def write(folder, msst_clone, examples_clone, lines, song_s):
    folder.mkdir()
    (folder / "classify.py").write_text(CLASSIFY)
    (folder / "embed.py").write_text(EMBED)
    for part, name in enumerate(["seen", "unseen"]):
        texts = Path(real_samples.write_lines(folder / f"{name}.txt", min(lines, 380), part)).read_text().splitlines()
        numbered = [f"{texts[number % len(texts)]} ({number})\n" for number in range(4 * lines)]
        (folder / f"{name}.txt").write_text("".join(numbered[:lines]))
        (folder / f"{name}-corpus.txt").write_text("".join(numbered))
        _write_song(folder / name / "song.wav", song_s, seed=part)
    _write_demucs(folder / "checkpoints")
    shutil.copytree(msst_clone, folder / "msst", ignore=shutil.ignore_patterns(".git", "gui", "docs"))
    _write_mdx23c(folder)
    for name in TRAINING:
        shutil.copytree(Path(examples_clone, name), folder / "examples" / name)
    text = (folder / "examples/word_language_model/data/wikitext-2/valid.txt").read_text().splitlines(keepends=True)
    (folder / "words").mkdir()
    for name, part in {"train": text[:600], "valid": text[600:660], "test": text[660:720]}.items():
        (folder / "words" / f"{name}.txt").write_text("".join(part))
    subprocess.run([sys.executable, "examples/time_sequence_prediction/generate_sine_wave.py"], cwd=folder, check=True)
    for output in ("labels.csv", "vectors.npy", "model.pt", "predict0.pdf"):
        (folder / output).write_text("from an earlier run")


def _write_song(file, seconds, seed):
    """Chords that swell, over bursts of noise."""
    chance = numpy.random.default_rng(seed)
    time = numpy.arange(int(seconds * RATE))[:, None] / RATE
    tones = sum(
        numpy.sin(2 * numpy.pi * pitch * time + chance.uniform(0, 6, 2)) * numpy.sin(time * chance.uniform(0.3, 3)) ** 2
        for pitch in chance.uniform(60, 2000, 8)
    )
    beats = chance.normal(size=(len(time), 2)) * numpy.exp(-20 * (time % 0.5))
    file.parent.mkdir()
    soundfile.write(file, 0.05 * tones + 0.1 * beats, RATE)


def _write_demucs(repository):
    from demucs.htdemucs import HTDemucs

    torch.manual_seed(0)
    kwargs = {"sources": ["drums", "bass", "other", "vocals"], "segment": 7.8}
    model = HTDemucs(**kwargs)
    reveal(model, check_generator())
    repository.mkdir()
    torch.save({"klass": HTDemucs, "args": (), "kwargs": kwargs, "state": model.state_dict()}, repository / "mine.th")


def _write_mdx23c(folder):
    """MSST's own config, with a quarter of its width and of its chunk."""
    config = yaml.full_load((folder / "msst/configs/config_vocals_mdx23c.yaml").read_text())
    config["model"] |= {"num_channels": 32, "growth": 32}
    config["audio"] |= {"chunk_size": 64512, "dim_t": 64}
    config["inference"] |= {"num_overlap": 2, "dim_t": 64}
    (folder / "mdx23c.yaml").write_text(yaml.dump(config))
    code = (
        "import torch; from utils.settings import get_model_from_config; torch.manual_seed(0); "
        "torch.save(get_model_from_config('mdx23c', '../mdx23c.yaml')[0].state_dict(), '../mdx23c.ckpt')"
    )
    subprocess.run([sys.executable, "-B", "-c", code], cwd=folder / "msst", check=True)
