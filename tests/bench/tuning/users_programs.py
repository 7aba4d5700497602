"""Three users' programs, each as it is, with an export applied, or around a hand-written session.

Usage: users_programs.py PROGRAM MODEL INPUT SIDE. SIDE is `eager`, an export's folder, or `RUNTIME:FILE`. The program
prints its number of requests. For each line `START STOP` it serves those requests, and prints the seconds that they
took. At the end of its input, it prints its results and the export's `calls` as JSON.
"""

import json
import runpy
import sys
import time
from itertools import cycle
from pathlib import Path

import numpy
import torch
import transformers

REQUEST_SIZES = (1, 1, 4, 32)
GROUP = 8  # texts that the hand-written program sends together, once they are sorted by length
KEPT_SCORE = 0.9


def session_of(side):
    """A hand-written dynamic session, as a function from named arrays to a list of arrays."""
    runtime, _, file = side.partition(":")
    if runtime == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options)
        names = [port.name for port in session.get_inputs()]
        return lambda arrays: session.run(None, {name: arrays[name] for name in names})
    sys.modules["openvino_telemetry"] = None
    import openvino

    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    names = [port.any_name for port in compiled.inputs]
    return lambda arrays: compiled([arrays[name] for name in names], share_inputs=True).to_tuple()


def tensors_from(session, tensors):
    return [
        torch.from_numpy(x) for x in session({name: x.numpy() for name, x in tensors.items() if torch.is_tensor(x)})
    ]


def classify(name, file, session):
    classifier = transformers.pipeline("text-classification", name, truncation=True)
    if session:
        output = transformers.modeling_outputs.SequenceClassifierOutput
        classifier.model.forward = lambda **tensors: output(logits=tensors_from(session, tensors)[0])
    return classifier.model, Path(file).read_text().splitlines(), lambda line: [classifier(line)[0]["label"]]


def embed(name, file, session):
    import sentence_transformers

    lines = Path(file).read_text().splitlines()
    requests = []
    for size in cycle(REQUEST_SIZES):
        if size > len(lines):
            break
        requests.append(lines[:size])
        del lines[:size]
    encoder = sentence_transformers.SentenceTransformer(name)
    if not session:
        return encoder, requests, encoder.encode

    def encode(texts):
        order = numpy.argsort([len(text) for text in texts])
        embeddings = numpy.empty((len(texts), 384), numpy.float32)
        for start in range(0, len(texts), GROUP):
            rows = order[start : start + GROUP]
            tokens = encoder.tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="np")
            total = (session(tokens)[0] * tokens["attention_mask"][..., None].astype(numpy.float32)).sum(1)
            embeddings[rows] = total / numpy.linalg.norm(total, axis=1, keepdims=True)
        return embeddings

    return encoder, requests, encode


def detect(name, folder, session):
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    net = torch.load("detector.pt", weights_only=False)  # `from_pretrained` would need timm and torchvision.
    if session:
        output = transformers.models.detr.modeling_detr.DetrObjectDetectionOutput
        net.forward = lambda **tensors: output(None, None, *tensors_from(session, tensors))

    @torch.no_grad()
    def boxes_in(picture):
        outputs = net(**processor(images=picture, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, KEPT_SCORE, [picture.size[::-1]])
        return torch.cat([found["labels"][:, None], found["boxes"]], 1).numpy()

    return net, [Image.open(file).convert("RGB") for file in sorted(Path(folder).iterdir())], boxes_in


def main(program, name, source, side):
    answers = sys.stdout
    sys.stdout = sys.stderr
    net, requests, serve = globals()[program](name, source, session_of(side) if ":" in side else None)
    export = None
    if Path(side).is_dir():
        export = runpy.run_path(f"{side}/model.py")
        export["apply"](net)
    print(len(requests), file=answers, flush=True)
    results = {}
    for line in sys.stdin:
        first, stop = map(int, line.split())
        start = time.perf_counter()
        results |= {number: serve(requests[number]) for number in range(first, stop)}
        seconds = time.perf_counter() - start
        time.sleep(0.05)  # Its threads spin for a moment, on the cores of the next program.
        print(seconds, file=answers, flush=True)
    items = [item for number in sorted(results) for item in numpy.asarray(results[number]).tolist()]
    print(json.dumps({"results": items, "calls": export and export["calls"](net)}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
