import math

import pytest
import torch

from bench_runner.models.sources.build import build_model
from tests.fake_workers import sweep_in_process
from tests.harness import VERIFIED, column, config_of, needs, write
from tests.hub.tiny import WORDS, saved
from tests.in_process import built

pytestmark = needs("transformers")
LETTERS = math.log(64)


@pytest.mark.parametrize(
    ("name", "options", "chunk", "shape", "loss"),
    [
        ("BertForMaskedLM", {}, 12, [2, 12, 64], LETTERS),
        ("BertForSequenceClassification", {"num_labels": 5}, 12, [2, 5], math.log(5)),
        ("BertForSequenceClassification", {"num_labels": 1}, 12, [2, 1], None),
        ("BertForTokenClassification", {"num_labels": 9}, 12, [2, 12, 9], math.log(9)),
        ("BertForQuestionAnswering", {}, 12, [2, 12], math.log(12)),
        ("GPT2LMHeadModel", {}, 12, [2, 12, 64], LETTERS),
        ("T5ForConditionalGeneration", {}, 12, [2, 12, 64], None),
        ("WhisperForConditionalGeneration", {}, "30s", [2, 32, 64], LETTERS),
        ("Wav2Vec2ForCTC", {}, "1s", [2, 49, 64], None),
        ("Wav2Vec2ForSequenceClassification", {"num_labels": 4}, "1s", [2, 4], math.log(4)),
        ("YolosForObjectDetection", {"num_labels": 3}, 32, [2, 10, 4], None),
        ("ViTModel", {}, 16, [2, 5, 16], None),
        ("VisionEncoderDecoderModel", {}, 16, [2, 32, 64], LETTERS),
    ],
)
def test_each_kind_runs_from_its_config_and_trains_on_its_own_loss(name, options, chunk, shape, loss):
    """With fresh weights, a cross-entropy is the logarithm of the number of choices."""
    model = [*saved(name, **options), f"chunk_size={chunk}", "batch_size=2"]
    inference = built("inference", *model)
    with torch.no_grad():
        assert list(next(iter(inference.eager_module(*inference.inputs).values())).shape) == shape
    with torch.enable_grad():
        (train := built("train", *model)).sample(1)
    assert train.problem() is None
    assert loss is None or train._loss.item() == pytest.approx(loss, rel=0.1)


@pytest.mark.parametrize(("keys", "runs_all"), [([], True), (["+model.kwargs.layerdrop=1.0"], False)])
def test_every_layer_trains_unless_layerdrop_is_asked_for(keys, runs_all):
    with torch.enable_grad():
        (train := built("train", *saved("Wav2Vec2ForCTC", layerdrop=1.0), "chunk_size=1s", *keys)).sample(1)
    train.after_first_step()
    assert (train.facts["parameters_without_gradient"] == 0) == runs_all == ("layerdrop" in train.warnings[0])


def test_a_text_model_is_verified_in_both_benchmarks_on_a_text_file(sweep):
    write("lines.txt", "The café is open\nthe cafe is closed\nopen")
    setting = ["precision=amp_bf16", "verify.input=lines.txt", "batch_size=2"]
    rows = sweep(*saved("BertForMaskedLM", initializer_range=0.3), *setting, base=VERIFIED)
    assert column(rows, "verification") == ["passed"] * 2, column(rows, "error")
    assert all(row["relative_error"] > 1e-4 for row in rows) and rows[0]["chunk_size"] == "16"


@pytest.mark.parametrize(
    ("name", "labels_in_a_call"),
    [("BertForSequenceClassification", 3), ("BertForTokenClassification", 15), ("BertForMaskedLM", 15)],
)
def test_each_text_or_real_token_has_one_label(name, labels_in_a_call):
    write("lines.txt", "the cafe is open\nthe cafe is closed\nopen")
    setting = ["suite=inference", "precision=amp_bf16", "verify.input=lines.txt", "batch_size=3"]
    (row,) = sweep_in_process(*saved(name), *setting)
    assert row["verified_labels"] == 3 * labels_in_a_call and row["label_agreement"] > 0.5, row["error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_text_goes_through_the_models_tokenizer(tmp_path, encoding):
    (tmp_path / "lines.txt").write_bytes("The café is open\r\n\r\n closed \r\n".encode(encoding))
    sampler = built("inference", *saved("BertModel"), "chunk_size=7", "batch_size=2").samples.model.sampler
    ids, _, mask = sampler.for_call(1, 0, "lines.txt")
    assert [" ".join(WORDS[token] for token in row) for row in ids] == [
        "[CLS] the cafe is open [SEP] [PAD]",
        "[CLS] closed [SEP] [PAD] [PAD] [PAD] [PAD]",
    ]
    assert mask.sum(1).tolist() == [6, 3]


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("TimeSeriesTransformerModel", "seed=0", "Give model.example"),
        ("BertModel", "chunk_size=33", "at most 32 tokens"),
        ("BertModel", "chunk_size=8x4", "chunk_size is tokens"),
        ("BertModel", "model.head=AutoModl", "Did you mean AutoModel"),
        ("BertModel", "model.head=AutoModelForTokenClassification", "no weights for 2 keys"),
        ("WhisperForConditionalGeneration", "chunk_size=31s", "at most 30 s"),
    ],
)
def test_what_cannot_be_handled_says_what_to_give(name, override, message):
    with pytest.raises(ValueError, match=message):
        built("inference", *saved(name), override)


@needs("skimage")
@pytest.mark.slow
def test_pretrained_detr_finds_the_cat_with_or_without_timm(on_hub):
    import skimage.data
    import transformers

    from bench_runner.models.sources.hf.planning import fetch

    on_hub(name := "facebook/detr-resnet-50")
    config = config_of("model=hf", f"model.name={name}").model
    fetch(config.model_dump())
    module = build_model(config).module.eval()
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(skimage.data.chelsea(), do_resize=False)
    with torch.no_grad():
        chances = module(torch.as_tensor(pixels["pixel_values"][0])[None]).logits.softmax(-1)[0, :, :-1].amax(0)
    assert module.config.id2label[int(chances.argmax())] == "cat" and chances.max() > 0.9
