"""A sentence-transformers model gives what that library gives, without the library."""

import json
from pathlib import Path

import pytest
import torch

from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.model_sources import source_warnings
from bench_runner.config.planning.planner import Planner
from bench_runner.core.errors import UsageError
from bench_runner.models.sources.hf.sentence_modules import TextOptions, read_text_options
from tests.harness import experiment, needs, write
from tests.hub.tiny import saved
from tests.in_process import built

pytestmark = needs("transformers")
TEXTS = ["the cafe is open", "closed", "the cafe is open the cafe is closed"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
FOLDER = Path("BertModel")
MODEL = ["model=hf", f"model.name={FOLDER}"]


def save_in_old_layout(*more, pooling=None, transformer=None):
    """`more` are the classes of further modules."""
    saved("BertModel")
    types = ["sentence_transformers.models.Transformer", "sentence_transformers.models.Pooling", *more]
    paths = ["", *(f"{index}_{name.rpartition('.')[2]}" for index, name in enumerate(types) if index)]
    modules = [{"name": str(index), "type": name, "path": paths[index]} for index, name in enumerate(types)]
    write(FOLDER / "modules.json", json.dumps(modules))
    write(FOLDER / "1_Pooling/config.json", json.dumps({"word_embedding_dimension": 16} | (pooling or {})))
    write(FOLDER / "sentence_bert_config.json", json.dumps(transformer or {"max_seq_length": 8}))


def assert_same_embeddings(padding_side="right"):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(str(FOLDER), device="cpu")
    theirs.tokenizer.padding_side = padding_side
    batch = theirs.tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    ours = built("inference", *MODEL).eager_module
    outputs = ours.call(**batch)
    expected = theirs.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(outputs["sentence_embedding"], expected, atol=1e-5, rtol=1e-5)
    return ours, batch, outputs


@needs("sentence_transformers")
@pytest.mark.parametrize(("padding_side", "safetensors"), [("right", True), ("left", False)])
def test_all_modes_and_layers_give_what_the_library_gives(padding_side, safetensors):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    saved("BertModel")
    norm = modules.LayerNorm(12)
    torch.nn.init.normal_(norm.norm.weight)
    layers = [
        modules.Transformer(str(FOLDER)),
        modules.Pooling(16, MODES[::-1]),
        modules.Dense(96, 12, use_residual=True),
        modules.Dropout(),
        modules.Dense(12, 12, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        norm,
        modules.Normalize(),
    ]
    SentenceTransformer(modules=layers, device="cpu", truncate_dim=10).save(
        str(FOLDER), create_model_card=False, safe_serialization=safetensors
    )
    assert_same_embeddings(padding_side)


@needs("sentence_transformers")
@pytest.mark.parametrize("flags", [[], ["lasttoken", "mean_tokens", "cls_token", "max_tokens"]])
def test_the_old_layout_gives_what_the_library_gives(flags):
    save_in_old_layout(pooling={f"pooling_mode_{flag}": True for flag in flags})
    ours, batch, outputs = assert_same_embeddings()

    bare = ours.inner(**batch)
    is_real = batch.attention_mask.bool()
    assert list(outputs) == ["sentence_embedding", "last_hidden_state", "pooler_output"]
    assert torch.equal(outputs["last_hidden_state"][is_real], bare.last_hidden_state[is_real])
    assert not outputs["last_hidden_state"][~is_real].any()
    by_position = ours.call(batch.input_ids, batch.attention_mask)
    assert torch.equal(by_position["sentence_embedding"], outputs["sentence_embedding"])


def test_texts_are_prepared_as_encode_does():
    save_in_old_layout(transformer={"max_seq_length": 8, "do_lower_case": True})
    prompts = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
    write(FOLDER / "config_sentence_transformers.json", json.dumps(prompts))
    options = read_text_options(FOLDER)
    assert options == TextOptions(max_tokens=8, lowercases=True, prompt="Query: ")
    assert options.prepared("Is it Open") == "query: is it open"


def test_a_stored_experiment_stays_the_bare_transformer():
    save_in_old_layout()
    old = experiment(*MODEL, "suite=inference", "model.head=AutoModel")  # as every such model used to be planned
    assert old.plain["model"].pop("pooling") is None
    new = experiment(*MODEL, "suite=inference")
    assert new.plain["model"]["pooling"] is True and new.signature != old.signature
    for stored in (old, new):
        (again,) = Planner(Composer(), [], multirun=False).derive([stored.plain]).experiments
        assert again.signature == stored.signature
    assert experiment(*MODEL, "suite=train").plain["model"]["pooling"] is None


@pytest.mark.parametrize(("benchmark", "key"), [("inference", "model.pooling=false"), ("train", "model.pooling=true")])
def test_the_bare_transformer_is_measured_by_choice_and_in_training(benchmark, key):
    save_in_old_layout()
    module = built(benchmark, *MODEL, key).eager_module
    assert list(module.call(input_ids=torch.tensor([[2, 5, 3]]))) == ["last_hidden_state", "pooler_output"]
    assert not list(source_warnings(experiment(*MODEL, f"suite={benchmark}", key).plain))


def test_a_checkpoint_is_not_mixed_with_the_repositorys_dense_layer():
    save_in_old_layout("sentence_transformers.models.Dense")
    write(FOLDER / "2_Dense/config.json", json.dumps({"in_features": 16, "out_features": 4}))
    assert experiment(*MODEL, "suite=inference").plain["model"]["pooling"] is True
    plain = experiment(*MODEL, "suite=inference", f"model.checkpoint={FOLDER}/model.safetensors").plain
    assert plain["model"]["pooling"] is False and list(source_warnings(plain))


def test_the_signature_covers_the_modules_of_a_folder():
    save_in_old_layout()
    by_mean = experiment(*MODEL, "suite=inference")
    write(FOLDER / "1_Pooling/config.json", json.dumps({"pooling_mode": "cls"}))
    assert experiment(*MODEL, "suite=inference").signature != by_mean.signature


@pytest.mark.parametrize(
    ("more", "options", "named"),
    [
        (["sentence_transformers.models.CNN"], {}, "CNN"),
        (["my_code.Normalize"], {}, "my_code.Normalize"),
        (["sentence_transformers.models.Dense"], {}, "2_Dense"),
        ([], {"pooling": {"include_prompt": False}}, "include_prompt"),
        ([], {"pooling": {"pooling_mode": "median"}}, "median"),
        ([], {"transformer": {"config_args": {"num_hidden_layers": 1}}}, "config_args"),
    ],
)
def test_what_cannot_be_computed_exactly_is_named(more, options, named):
    save_in_old_layout(*more, **options)
    plain = experiment(*MODEL, "suite=inference").plain
    (warning,) = source_warnings(plain)
    assert plain["model"]["pooling"] is False and named in warning
    with pytest.raises(UsageError, match=named):
        experiment(*MODEL, "suite=inference", "model.pooling=true")


@pytest.mark.slow
def test_every_mode_is_captured_for_any_size():
    save_in_old_layout(pooling={"pooling_mode": MODES})
    module = built("inference", *MODEL).eager_module

    def inputs(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return torch.randint(5, 10, mask.shape), torch.zeros_like(mask), mask

    axes = (torch.export.Dim.DYNAMIC,) * 2
    with torch.no_grad():
        exported = torch.export.export(module, inputs(6, 4, 5), dynamic_shapes=((axes,) * 3,))
        program = exported.module(check_guards=False)  # torch 2.9 cannot run its guards on `*tensors`.
        for other in (inputs(2, 9), inputs(16, 3, 1, 7)):
            assert program(*other)["sentence_embedding"].shape == (len(other[0]), 96)
            torch.testing.assert_close(program(*other), module(*other))
