"""What a recording of `generate` holds beside its module and tensors: options, lengths of speech and a tokenizer."""

import hashlib
from pathlib import Path
from typing import Any

from bench_runner.benchmarks.real_calls.sample import RealCall, RealCalls
from bench_runner.config import recording_file
from bench_runner.config.recording_file import GenerationFacts
from bench_runner.models.sources.script.generation import load_options
from bench_runner.models.sources.script.loading import SavedModule
from bench_runner.scripts.recording import speech
from bench_runner.scripts.recording.candidate import OPTIONS, TOKENIZER
from bench_runner.scripts.recording.content import digest_of_content
from bench_runner.scripts.recording.inside.pool import Calls


class Generation:
    """The files of a candidate that generates. A sample must be one of these `calls`."""

    def __init__(self, folder: Path, calls: Calls) -> None:
        self._folder = folder
        self._options = load_options(folder / OPTIONS)
        self.first_options: dict[str, Any] = self._options[calls.seen[0].digest]
        self._keys = {id(tensors[0]): digest for digest, tensors in calls.kept.items()}
        self._tokenizer_files = sorted((folder / TOKENIZER).glob("*"))

    def members(self) -> dict[str, Path]:
        """Returns the files for the recording, by their names in it."""
        tokenizer = {f"{recording_file.TOKENIZER}/{file.name}": file for file in self._tokenizer_files}
        return {recording_file.OPTIONS: self._folder / OPTIONS} | tokenizer

    def digest_of(self, sample: RealCalls) -> str:
        """Returns the digest of each call's options, and of the tokenizer that words are judged with."""
        options = [self._options[self._key_of(call)] for call in sample.calls]
        distinct = {id(values): values for values in options}
        digests = {key: digest_of_content(values, None) for key, values in distinct.items()}
        pairs = sorted((call.digest, digests[id(values)]) for call, values in zip(sample.calls, options, strict=True))
        digest = hashlib.sha256(repr(pairs).encode())
        for file in self._tokenizer_files:
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def facts_of(self, sample: RealCalls, saved: SavedModule) -> GenerationFacts:
        """Also adds to the sample's warnings."""
        audio_s = []
        for call in sample.calls:
            args, kwargs = saved.form.filled(call.tensors)
            features = speech.features_in(saved.module, (args, kwargs))
            if features is None:
                audio_s.append(0.0)
                continue
            mask = kwargs.get("attention_mask")
            audio_s.append(speech.seconds_in(features, mask))
            if mask is None and speech.UNMASKED not in sample.warnings:
                sample.warnings.append(speech.UNMASKED)
        return GenerationFacts(
            option_keys=list(map(self._key_of, sample.calls)),
            audio_s=audio_s,
            is_from_folder=(self._folder / TOKENIZER).is_dir(),
        )

    def _key_of(self, call: RealCall) -> str:
        return self._keys[id(call.tensors[0])]
