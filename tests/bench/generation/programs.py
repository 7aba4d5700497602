"""A user's program, and hand-written ones that do the same work. Each answers blocks of requests from its input.

    python programs.py WAY CASE_JSON

A request is a text or a recording in memory, and its answer a text. So the tokenizer or processor is timed too.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import numpy

THREADS = 2
WAY, PRECISION = (*sys.argv[1].split(), "")[:2]
CASE = json.loads(sys.argv[2])
NAME = CASE["name"]
KIND = CASE["kind"]
BEAMS = CASE["beams"]
NEW_TOKENS = CASE["new_tokens"]
FOLDER = Path(CASE["folder"])


def as_prompt(text):
    if KIND == "chat":
        return [{"role": "user", "content": text}]
    return text


def users_program(model, prepare=lambda program: None):
    """A `pipeline`. transformers has none for T5, so that is three lines."""
    import transformers

    if KIND == "speech":
        processor = transformers.AutoProcessor.from_pretrained(NAME)
        parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        pipe = transformers.pipeline("automatic-speech-recognition", model, **parts)
        prepare(pipe)
        options = {"language": "en", "num_beams": BEAMS, "max_new_tokens": NEW_TOKENS}
        return lambda sound: pipe(sound, generate_kwargs=options)["text"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    if KIND == "translation":
        prepare(model)

        def translate(text):
            tokens = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=NEW_TOKENS)
            return tokenizer.decode(tokens[0], skip_special_tokens=True)

        return translate
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    prepare(pipe)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "return_full_text": False}
    return lambda text: pipe(as_prompt(text), clean_up_tokenization_spaces=False, **options)[0]["generated_text"]


def model_class(module, prefix):
    suffix = {"speech": "SpeechSeq2Seq", "translation": "Seq2SeqLM"}.get(KIND, "CausalLM")
    return getattr(module, f"{prefix}ModelFor{suffix}")


def in_torch():
    import torch
    import transformers

    model = model_class(transformers, "Auto").from_pretrained(NAME, dtype=torch.float32)
    if WAY == "own":
        return users_program(model)
    export = runpy.run_path(str(FOLDER / "fast/model.py"))
    ENDINGS.append(lambda: export["calls"](model))
    return users_program(model, export["apply"])


def in_optimum_intel():
    import optimum.intel

    kind = model_class(optimum.intel, "OV")
    saved = FOLDER / f"openvino-{PRECISION}"
    if not saved.exists():
        kind.from_pretrained(NAME, export=True, compile=False, load_in_8bit=PRECISION == "int8").save_pretrained(saved)
    config = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    return users_program(kind.from_pretrained(saved, ov_config=config))


def converted():
    import ctranslate2

    saved = FOLDER / "ctranslate2"
    if not saved.exists():
        copied = ["tokenizer.json", "preprocessor_config.json"] if KIND == "speech" else None
        ctranslate2.converters.TransformersConverter(NAME, copy_files=copied).convert(
            str(saved), quantization="float32"
        )
    return str(saved)


def in_faster_whisper():
    from faster_whisper import WhisperModel

    model = WhisperModel(converted(), device="cpu", compute_type=PRECISION, cpu_threads=THREADS)
    options = {"language": "en", "beam_size": BEAMS, "max_new_tokens": NEW_TOKENS, "temperature": 0.0}
    options |= {"without_timestamps": True, "no_speech_threshold": None}
    return lambda sound: "".join(segment.text for segment in model.transcribe(sound, **options)[0])


def in_ctranslate2():
    import ctranslate2
    import transformers

    options = {"compute_type": PRECISION, "intra_threads": THREADS}
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

    def text_of(ids):
        return tokenizer.decode(ids, skip_special_tokens=True)

    if KIND == "speech":
        whisper = ctranslate2.models.Whisper(converted(), **options)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(NAME)
        start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

        def transcribe(sound):
            features = extractor(sound, sampling_rate=16000, return_tensors="np").input_features
            stored = ctranslate2.StorageView.from_array(features)
            (result,) = whisper.generate(stored, [start], beam_size=BEAMS, max_length=2 * NEW_TOKENS)
            return text_of(result.sequences_ids[0])

        return transcribe
    if KIND == "translation":
        translator = ctranslate2.Translator(converted(), **options)

        def translate(text):
            source = tokenizer.convert_ids_to_tokens(tokenizer.encode(text))
            (result,) = translator.translate_batch([source], beam_size=1, max_decoding_length=NEW_TOKENS)
            return text_of(tokenizer.convert_tokens_to_ids(result.hypotheses[0]))

        return translate
    generator = ctranslate2.Generator(converted(), **options)

    def write(text):
        if KIND == "chat":
            text = tokenizer.apply_chat_template(as_prompt(text), add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.convert_ids_to_tokens(tokenizer.encode(text))
        (result,) = generator.generate_batch([prompt], max_length=NEW_TOKENS, include_prompt_in_result=False)
        return text_of(result.sequences_ids[0])

    return write


ENDINGS = []
WAYS = {
    "own": in_torch,
    "export": in_torch,
    "optimum-intel": in_optimum_intel,
    "faster-whisper": in_faster_whisper,
    "CTranslate2": in_ctranslate2,
}

if __name__ == "__main__":
    answers = sys.stdout
    sys.stdout = sys.stderr
    requests = json.loads((FOLDER / "unseen.json").read_text())
    if KIND == "speech":
        requests = [numpy.load(file) for file in requests]
    program = WAYS[WAY]()
    program(requests[0])
    print(json.dumps("ready"), file=answers, flush=True)
    for line in sys.stdin:
        first, stop = map(int, line.split())
        began = time.perf_counter()
        texts = [program(request).strip() for request in requests[first:stop]]
        print(json.dumps([time.perf_counter() - began, texts]), file=answers, flush=True)
    print(json.dumps([ending() for ending in ENDINGS]), file=answers, flush=True)
