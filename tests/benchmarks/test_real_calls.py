"""The calls that `replay` takes from each source, holds out and signs. No worker runs."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image

from bench_runner.benchmarks.benchmark import build_benchmark
from bench_runner.benchmarks.real_calls import sample, user_code
from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning import real_calls
from bench_runner.config.planning.pins import check_pinned_files
from bench_runner.config.planning.planner import Planner
from bench_runner.core.errors import UsageError
from bench_runner.devices.cpu import Cpu
from bench_runner.models.examples import streams
from bench_runner.status import DataError
from tests.harness import ROOT, config_of, convnet, experiment, known, write
from tests.hub.tiny import saved
from tests.in_process import built

pytestmark = pytest.mark.quick
FILE = f"{ROOT}/tests/replayed_models.py"
ANY_PICTURE = known("small_convnet", "[batch,3,chunk,chunk]")
SEQUENCES = ["model=custom", f"model.target={FILE}:Masked", "model.input=[batch,chunk,4]"]
SEQUENCE_DATA = [*SEQUENCES, "data=custom", f"data.target={FILE}:sequences"]


@pytest.fixture(autouse=True)
def planning_in_this_process(monkeypatch):
    def ask(module, function, subject, *arguments):
        try:
            return json.loads(json.dumps(getattr(user_code, function)(*arguments)))
        except DataError as error:
            raise UsageError(str(error)) from None

    monkeypatch.setattr(real_calls, "ask_benchmarks", ask)
    with torch.enable_grad():
        yield


def example(name, model="Masked"):
    return ["model=custom", f"model.target={FILE}:{model}", f"model.example={FILE}:{name}"]


def shapes(replay):
    return [list(call[0].shape) for call in replay.calls]


def verifying(*overrides, samples=None):
    config = config_of("suite=replay", *overrides)
    return build_benchmark("replay", config, Cpu(), lambda module: None, samples=samples)


def held_out(replay):
    return [replay.inputs_of_call(call) for call in replay.calls_to_verify() if call]


def write_pictures(folder, sizes):
    Path(folder).mkdir()
    for number, (width, height) in enumerate(sizes):
        pixels = numpy.random.default_rng(number).integers(256, size=(height, width, 3), dtype=numpy.uint8)
        Image.fromarray(pixels).save(f"{folder}/{number}.bmp")
    return f"verify.input={folder}"


def signature(*overrides):
    return experiment("suite=replay", *overrides).signature


def reproduced(stored, *overrides):
    (only,) = Planner(Composer(), overrides, multirun=False).derive([stored.plain]).experiments
    return only.signature


def test_lines_are_padded_only_to_their_request_and_cut_at_the_models_limit():
    words = [1, 3, 2, 6, 50, 4, 1]
    write("lines.txt", "\n\n".join(" ".join(["cafe"] * count) for count in words))
    model = [*saved("BertForSequenceClassification"), "verify.input=lines.txt"]
    replay = built("replay", *model, "suite.replay.batch_sizes=[1,3]")
    assert shapes(replay) == [[1, 3], [3, 8], [1, 32], [2, 6]]
    assert [spec.name for spec in replay.samples.model.inputs] == ["input_ids", "token_type_ids", "attention_mask"]
    assert replay.facts["padding_share"] == pytest.approx(1 - (3 + 17 + 32 + 9) / (3 + 24 + 32 + 12))
    assert (replay.facts["calls"], replay.work_sizes["items"]) == (4, 7)
    assert replay.facts["preparation_s"] > 0
    assert shapes(built("replay", *model, "chunk_size=5")) == [[1, min(5, count + 2)] for count in words]
    assert real_calls.varies_in_size(config_of(*model))


def test_pictures_have_the_size_that_the_processor_gives_them():
    transformers = pytest.importorskip("transformers")
    model = saved("YolosForObjectDetection")
    size = {"shortest_edge": 32, "longest_edge": 96}
    transformers.YolosImageProcessorPil(size=size).save_pretrained("YolosForObjectDetection")
    folder = write_pictures("photos", [(40, 20), (20, 40), (50, 50)])
    replay = built("replay", *model, folder)
    assert sorted(shapes(replay)) == [[1, 3, 32, 32], [1, 3, 32, 64], [1, 3, 64, 32]]
    from_data = built("replay", *model, "data=image_folder", "data.path=photos")
    assert sorted(shapes(from_data)) == sorted(shapes(replay))
    replay.step()


def test_without_a_processor_pictures_keep_their_size_unless_one_is_given():
    folder = write_pictures("photos", [(12, 9), (9, 12), (10, 10)])
    assert sorted(shapes(built("replay", *ANY_PICTURE, folder))) == [[1, 3, 9, 12], [1, 3, 10, 10], [1, 3, 12, 9]]
    assert shapes(built("replay", *convnet(), folder, "batch_size=2")) == [[2, 3, 8, 8], [1, 3, 8, 8]]
    write("photos/broken.jpg", "no picture")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        built("replay", *ANY_PICTURE, folder)


def test_one_picture_is_checked_on_other_views_of_it():
    write_pictures("photos", [(12, 9)])
    replay = verifying(*ANY_PICTURE, "verify.input=photos/0.bmp")
    ((timed,),) = replay.calls
    views = [view for (view,) in held_out(replay)]
    assert len(views) > 3 and all(view.shape == timed.shape and not torch.equal(view, timed) for view in views)


def test_recordings_keep_their_lengths_and_are_cut_at_the_chunk():
    soundfile = pytest.importorskip("soundfile")
    Path("clips").mkdir()
    for length in (4000, 8000, 20_000):
        soundfile.write(f"clips/{length}.wav", numpy.random.default_rng(0).uniform(-1, 1, length), 16_000)
    model = [*saved("Wav2Vec2ForCTC"), "verify.input=clips"]
    replay = built("replay", *model)
    assert sorted(shapes(replay)) == [[1, 4000], [1, 8000], [1, 20_000]]
    assert replay.work_sizes["audio_s"] == 2
    assert shapes(built("replay", *model, "batch_size=3")) == [[3, 20_000]]
    plain = [*known("Scales", "[batch,1,chunk]"), "model.sample_rate=16000", "verify.input=clips", "chunk_size=0.5s"]
    assert sorted(shapes(built("replay", *plain))) == [[1, 1, 4000], *[[1, 1, 8000]] * 3]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (example("listed"), [[1, 3, 4], [5, 3, 4], [2, 3, 4]]),
        (example("in_one_buffer"), [[1, 2, 4], [1, 4, 4], [1, 8, 4]]),
        (
            [*example("with_batches"), "suite.replay.batch_sizes=[1,4]"],
            [[size, length, 4] for length in (3, 5, 7) for size in (1, 4)],
        ),
        (example("one_batch"), [[6, 3, 4]]),
        ([*example("one_batch"), "batch_size=1"], [[1, 3, 4]] * 6),
        ([*example("one_batch"), "suite.replay.batch_sizes=[1,4]"], [[1, 3, 4], [4, 3, 4], [1, 3, 4]]),
    ],
)
def test_an_examples_calls_keep_their_sizes_and_batches(overrides, expected):
    replay = built("replay", *overrides)
    assert shapes(replay) == expected
    assert len({float(call[0].sum()) for call in replay.calls}) == len(expected)
    assert not replay.warnings


def test_padding_is_counted_also_where_the_mask_has_no_name():
    masks = [torch.tensor([[1, 1, 1], [1, 0, 0]]), torch.tensor([[1, 1]])]
    torch.save([(torch.randn(*mask.shape, 4), mask) for mask in masks], "calls.pt")
    replay = built("replay", "model=custom", f"model.target={FILE}:Masked", "model.example=calls.pt")
    assert replay.facts["padding_share"] == 2 / 8


def test_a_function_is_drawn_from_for_each_request():
    replay = built("replay", *example("drawn"), "suite.replay.batch_sizes=[1,3]")
    assert [batch for batch, _, _ in shapes(replay)] == [1, 3] * 16
    assert len({length for _, length, _ in shapes(replay)}) > 10


def test_a_saved_list_is_many_calls_unless_the_model_takes_a_list():
    torch.save([torch.randn(1, length, 4) for length in (2, 9, 5)], "calls.pt")
    assert shapes(built("replay", *SEQUENCES, "verify.input=calls.pt")) == [[1, 2, 4], [1, 9, 4], [1, 5, 4]]
    replay = built("replay", "model=custom", f"model.target={FILE}:TakesList", "model.example=calls.pt")
    assert [len(call) for call in replay.calls] == [3]
    replay.step()


def test_a_data_set_is_collated_by_the_users_function():
    assert sorted(shapes(built("replay", *SEQUENCE_DATA))) == [[1, length, 4] for length in range(1, 11)]
    replay = built("replay", *SEQUENCE_DATA, "batch_size=4", f"data.collate={FILE}:padded")
    assert sorted(shapes(replay)) == [[2, 10, 4], [4, 4, 4], [4, 8, 4]]
    with pytest.raises(DataError, match=r"data\.collate"):
        built("replay", *SEQUENCE_DATA, "batch_size=4")


def test_calls_of_another_form_are_left_out_and_counted():
    replay = built("replay", *example("of_two_forms"))
    assert shapes(replay) == [[1, length, 4] for length in (2, 3, 4, 5)]
    assert ["1 of the 5 calls" in warning for warning in replay.warnings] == [True]
    with pytest.raises(DataError, match="5 forms"):
        built("replay", *example("of_many_forms"))


def test_an_endless_generator_gives_a_sample_of_its_sizes_and_a_range_of_all(monkeypatch):
    monkeypatch.setattr(streams, "MAX_READ_CALLS", 400)
    monkeypatch.setattr(sample, "MAX_REPLAYED_CALLS", 20)
    replay = verifying(*example("endless"))
    lengths = [length for _, length, _ in shapes(replay)]
    assert len(lengths) == 20 and numpy.mean(lengths) == pytest.approx(50.5, rel=0.05)
    assert replay.workload.shapes.describe() == "[1, 1..100, 4]"
    assert len(replay.warnings) == 2


def test_no_real_input_is_refused():
    with pytest.raises(UsageError, match="real calls"):
        experiment("suite=replay", *convnet())
    with pytest.raises(DataError, match="no call"):
        built("replay", *example("nothing"))
    Path("empty").mkdir()
    with pytest.raises(UsageError, match="no pictures"):
        experiment("suite=replay", *convnet(), "verify.input=empty")
    with pytest.raises(UsageError, match="suite=replay"):
        experiment("suite=inference", *convnet(), write_pictures("photos", [(8, 8)]))


def test_other_benchmarks_time_a_generators_first_call():
    inference = built("inference", *example("calls"), "batch_size=2")
    assert inference.facts["input_shape"] == [2, 2, 4]
    assert any("suite=replay" in warning for warning in inference.warnings)


def test_the_check_gets_both_ends_and_nothing_that_was_built_calibrated_or_screened_on():
    def values(calls):
        return {float(x.sum()) for (x,) in calls}

    screening = verifying(*example("calls"), "verify.stage=screen", samples="held_out")
    confirming = verifying(*example("calls"), "verify.stage=confirm", samples="held_out")
    traced = confirming.workload.example.tensors
    calibration = confirming.context.calibration(traced)
    assert values([traced]) < values(calibration) and len({x.shape for (x,) in calibration}) > 2
    groups = [values(calibration), values(held_out(screening)), values(held_out(confirming))]
    assert sum(map(len, groups)) == len(set.union(*groups)) == 12
    for replay in (confirming, verifying(*example("calls"))):
        assert {2, 128} <= {x.shape[1] for (x,) in held_out(replay)}
        assert not values([traced]) & values(held_out(replay))
    assert screening.workload.shapes == confirming.workload.shapes


def test_files_are_signed_by_content_whatever_they_are_called():
    folder = write_pictures("photos", [(8, 8)] * 4 + [(9, 8)])
    stored = experiment("suite=replay", *convnet(), folder, "batch_size=2")
    first = built("replay", *convnet(), folder, "batch_size=2").calls
    shutil.copytree("photos", "moved")
    Path("moved/0.bmp").rename("moved/z.bmp")
    write("moved/notes.txt", "no picture")
    assert signature(*convnet(), "verify.input=moved", "batch_size=2") == stored.signature == reproduced(stored)
    again = built("replay", *convnet(), "verify.input=moved", "batch_size=2").calls
    assert all(torch.equal(a, b) for (a,), (b,) in zip(first, again, strict=True))

    Image.new("RGB", (8, 8)).save("photos/1.bmp")
    assert signature(*convnet(), folder, "batch_size=2") != stored.signature
    with pytest.raises(UsageError, match="replaced"):
        check_pinned_files(stored.plain)
    assert reproduced(stored, "verify.input=moved") == stored.signature

    for name in ("a.pt", "b.pt"):
        torch.save([torch.ones(1, 2, 4), torch.ones(1, 3, 4)], name)
    assert signature(*SEQUENCES, "verify.input=a.pt") == signature(*SEQUENCES, "verify.input=b.pt")
    unsigned = [experiment(*convnet(), *typed).signature for typed in ([], ["verify.input=photos/1.bmp"])]
    assert unsigned[0] == unsigned[1]


def test_what_the_users_code_gives_is_signed():
    write("lengths.txt", "2 3")
    stored = experiment("suite=replay", *example("from_a_file"))
    assert reproduced(stored) == signature(*example("from_a_file")) == stored.signature
    write("lengths.txt", "2 4")
    changed = signature(*example("from_a_file"))
    assert changed != stored.signature
    with pytest.raises(UsageError, match="other calls"):
        reproduced(stored)
    assert reproduced(stored, f"model.example={FILE}:from_a_file") == changed
    assert any("signature" in warning for warning in build_benchmark("replay", stored.config, Cpu()).warnings)


@pytest.mark.parametrize(
    ("overrides", "varies"),
    [
        ([*example("calls"), "batch_size=1"], True),
        ([*example("listed"), "batch_size=1"], True),
        ([*example("drawn"), "batch_size=1"], True),
        ([*example("one_batch"), "batch_size=1"], False),
        ([*SEQUENCE_DATA, "chunk_size=4"], True),
        (convnet(), False),
    ],
)
def test_planning_knows_whether_the_sizes_vary(overrides, varies):
    assert real_calls.varies_in_size(config_of(*overrides)) is varies
