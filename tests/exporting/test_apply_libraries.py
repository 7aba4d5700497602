"""The libraries that call a user's model work unchanged after `apply`, and their calls are fast."""

import copy
import json

import pytest
import torch

from tests.exporting.written import written
from tests.harness import needs, write
from tests.hub.tiny import saved

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*no speed-up")
TEXTS = ["the cafe is open", "closed", "the cafe is closed the cafe is open"]
AMP = ["suite=inference", "precision=amp_bf16"]


def numbers_in(result):
    if isinstance(result, dict):
        return numbers_in([value for _, value in sorted(result.items())])
    if isinstance(result, list):
        return [number for item in result for number in numbers_in(item)]
    return [] if isinstance(result, str) else [float(result)]


def assert_same_and_fast(export, pipeline, run, calls, tolerance=0.05):
    wanted = run()
    assert export.apply(pipeline) is pipeline
    assert numbers_in(run()) == pytest.approx(numbers_in(wanted), abs=tolerance)
    assert export.calls(pipeline) == {"fast": calls, "original": 0, "reasons": {}}


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("text-classification", "BertForSequenceClassification", {"top_k": 1}),
        ("token-classification", "BertForTokenClassification", {"ignore_labels": []}),
        ("feature-extraction", "BertModel", {}),
    ],
)
def test_a_text_pipeline(task, name, options):
    export = written("out", *saved(name), *AMP)
    pipeline = transformers.pipeline(task, name, **options)
    assert_same_and_fast(export, pipeline, lambda: pipeline(TEXTS) + pipeline(TEXTS, batch_size=3), calls=4)


@pytest.mark.parametrize(
    ("task", "name", "processor", "options"),
    [
        ("image-classification", "ViTForImageClassification", "ViTImageProcessorPil", {}),
        ("object-detection", "YolosForObjectDetection", "YolosImageProcessorPil", {"threshold": 0}),
    ],
)
def test_an_image_pipeline(task, name, processor, options):
    from PIL import Image

    overrides = saved(name)
    getattr(transformers, processor)(size={"height": 16, "width": 16}).save_pretrained(name)
    export = written("out", *overrides, "suite=inference", "optimize=jit")
    pipeline = transformers.pipeline(task, name)
    picture = Image.effect_noise((40, 30), 50).convert("RGB")
    assert_same_and_fast(export, pipeline, lambda: pipeline(picture, **options), calls=1, tolerance=1e-4)


@torch.no_grad()
def test_a_keyword_keeps_the_fast_path_only_if_it_changes_nothing():
    name = "BertForSequenceClassification"
    export = written("out", *saved(name, initializer_range=0.5), "suite=inference", "chunk_size=6", "optimize=jit")
    plain = getattr(transformers, name).from_pretrained(name)
    net = export.apply(copy.deepcopy(plain))
    ids = torch.tensor([[2, 5, 6, 3, 0, 0]])
    mask = (ids > 0).long()

    def is_fast(*args, **keywords):
        before = export.calls(net)["fast"]
        found = net.forward(*args, **keywords)
        wanted = plain(*args, **keywords)
        assert type(found) is type(wanted) and len(found) == len(wanted)
        torch.testing.assert_close(found[0], wanted[0])
        assert isinstance(found, tuple) or vars(found).keys() == vars(wanted).keys()
        return export.calls(net)["fast"] > before

    assert is_fast(ids) and is_fast(ids, mask) and is_fast(ids, mask, 1 - mask)
    assert is_fast(input_ids=ids, attention_mask=None, labels=None, return_dict=True, use_cache=False)
    assert is_fast(ids, return_dict=False, output_attentions=False, output_hidden_states=None)
    assert not is_fast(ids, labels=torch.tensor([1]))
    assert not is_fast(ids, position_ids=ids)
    assert not is_fast(ids, mask.bool())
    assert not is_fast(inputs_embeds=torch.randn(1, 6, 16))
    assert not is_fast(ids, is_causal=True)
    assert not is_fast(ids, output_hidden_states=True) and is_fast(ids)  # though transformers has left its hooks
    net.config.output_hidden_states = plain.config.output_hidden_states = True
    assert not is_fast(ids)
    net.config.output_hidden_states = plain.config.output_hidden_states = False
    net.config.id2label = {0: "no", 1: "yes"}
    assert is_fast(ids)

    layers = export.storage.read(export.HERE / "artifacts/1/module.pt").identity.layers
    assert layers["bert"] == ("BertModel", f"transformers {transformers.__version__}")  # Another may rename it.

    net.save_pretrained("saved")
    assert is_fast(ids)
    for change in ({"attn_implementation": "eager"}, {"hidden_dropout_prob": 0.3}, {"use_cache": False}):
        export.apply(type(net).from_pretrained("saved", **change))
    for change in ({"hidden_act": "gelu_new"}, {"layer_norm_eps": 1e-9}, {"num_attention_heads": 4}):
        with pytest.raises(ValueError, match="not the model that was exported"):
            export.apply(type(net).from_pretrained("saved", **change))


@torch.no_grad()
def test_a_decoder_keeps_its_cache():
    name = "GPT2LMHeadModel"
    export = written("out", *saved(name), *AMP)
    net = transformers.GPT2LMHeadModel.from_pretrained(name)
    ids = torch.tensor([[5, 6, 7]])
    wanted = net.generate(ids, max_new_tokens=4, min_new_tokens=4)
    export.apply(net)
    assert len(net(ids)) == 2 and torch.equal(net.generate(ids, max_new_tokens=4, min_new_tokens=4), wanted)
    assert export.calls(net)["fast"] == 0
    assert list(net(ids, use_cache=False)) == ["logits"] and export.calls(net)["fast"] == 1


@needs("sentence_transformers", "onnxruntime", "onnxscript")
@pytest.mark.slow
def test_encode_at_any_size_and_beyond():
    from sentence_transformers import SentenceTransformer

    saved("BertModel", max_position_embeddings=512)
    SentenceTransformer("BertModel").save("embedder")
    write("lines.txt", "\n".join(" ".join(["cafe"] * words) for words in (3, 9, 2, 5, 7, 4, 8, 6, 1, 10, 3, 4)))
    replay = ["suite=replay", "verify.input=lines.txt", "suite.replay.batch_sizes=[1,3]"]
    export = written("out", "model=hf", "model.name=embedder", *replay, "optimize=onnxruntime")
    embedder = SentenceTransformer("embedder")

    def encode():
        return [embedder.encode(texts).tolist() for texts in (TEXTS, TEXTS[0], TEXTS[:2])]

    many = TEXTS * 200
    wanted = embedder.encode(many, batch_size=600, convert_to_tensor=True)
    assert_same_and_fast(export, embedder, encode, calls=3, tolerance=1e-5)
    assert torch.equal(embedder.encode(many, batch_size=600, convert_to_tensor=True), wanted)
    assert export.calls(embedder)["original"] == 1
    loaded = export.load()
    tokens = embedder.tokenizer(many, padding=True, return_tensors="pt")
    torch.testing.assert_close(loaded(**tokens)["sentence_embedding"], wanted)
    assert export.calls(loaded)["original"] == 1


@needs("demucs")
def test_apply_model_on_a_bag(tmp_path, monkeypatch):
    import safetensors.torch
    from demucs.apply import apply_model
    from demucs.htdemucs import HTDemucs
    from demucs.pretrained import get_model
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--adefossez--HTDemucs-6s"
    write(repository / "refs/main", "a" * 40)
    members = ["f7e0c4bc", "d12395a8"]
    folder = write(repository / f"snapshots/{'a' * 40}/htdemucs_6s.yaml", json.dumps({"models": members})).parent
    arguments = {"sources": ["a", "b"], "channels": 8, "depth": 2, "nfft": 128, "t_layers": 1, "t_heads": 2}
    arguments |= {"samplerate": 8000, "segment": 0.25}
    metadata = {"klass": "demucs.htdemucs.HTDemucs", "args": "[]", "kwargs": json.dumps(arguments)}
    for member in members:
        safetensors.torch.save_file(HTDemucs(**arguments).state_dict(), folder / f"{member}.safetensors", metadata)

    track = ["suite=track", "suite.track.length=0.5s", "optimize=channels_last"]
    export = written("out", "model=demucs", "model.name=htdemucs_6s", *track)
    bag = get_model("htdemucs_6s")
    mix = torch.randn(1, 2, 4000) / 10
    wanted = apply_model(bag, mix, shifts=0)
    torch.testing.assert_close(apply_model(export.apply(bag), mix, shifts=0, num_workers=2), wanted)
    assert export.calls(bag) == {"fast": 6, "original": 0, "reasons": {}}
    assert export.calls(bag.models[1])["fast"] == 3

    separator = export.load()
    separator.separate(mix[0], 8000)
    assert export.calls(separator)["fast"] >= 6
    export.apply(export.remove(bag).models[1])
    torch.nn.init.zeros_(next(bag.models[0].parameters()))
    with pytest.raises(ValueError, match="other values"):
        export.apply(bag)
