"""How the NumPy form takes its arguments."""

import numpy
import pytest

from bench_runner.portable.numpy_calling import Array, NumpyModel
from bench_runner.portable.routing import ByShape
from bench_runner.portable.shapes import ShapeRange

pytestmark = pytest.mark.quick
TOKENS = ShapeRange((("batch", "length"),) * 2, {"batch": (1, 4), "length": (1, 8)})
IDS = numpy.array([[5, 6, 7], [8, 9, 0]])
MASK = numpy.array([[1, 1, 1], [1, 1, 0]])


def text_model():
    return NumpyModel(
        ByShape([(TOKENS, lambda ids, mask: {"ids": ids, "mask": mask})]),
        arguments={
            "attention_mask": Array(1, "attention_mask", "int64"),
            "input_ids": Array(0, "input_ids", "int32"),
            "use_cache": False,
        },
        shapes=[TOKENS],
        positional=["input_ids", "attention_mask", "labels"],
        implied={"use_cache": False},
        defaults={"labels": None},
    )


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((IDS, MASK), {}),
        ((IDS.tolist(), MASK.astype(bool), None), {"use_cache": False}),
        ((), {"attention_mask": MASK.T.copy().T, "input_ids": IDS.astype("uint8"), "token_type_ids": 0 * IDS}),
    ],
)
def test_each_spelling_of_the_call_gives_the_same_arrays(args, kwargs):
    output = text_model()(*args, **kwargs)
    assert output["ids"].tolist() == IDS.tolist() and output["ids"].dtype == "int32"
    assert output["mask"].tolist() == MASK.tolist() and output["mask"].dtype == "int64"


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"input_ids": IDS + 2**31}, ValueError, "do not fit into int32"),
        ({"input_ids": IDS + 0.5}, TypeError, "not of float64"),
        ({"input_ids": "a text"}, TypeError, "input_ids must be an array"),
        ({"input_ids": [[1, 2], [3]]}, ValueError, "differ in length"),
        ({"input_ids": IDS[0], "attention_mask": MASK[0]}, ValueError, r"1\.\.4, 1\.\.8.*input_ids \[3\]"),
        ({"attention_mask": MASK[:, :2]}, ValueError, r"attention_mask \[2, 2\]"),
        ({"input_ids": numpy.tile(IDS, 3), "attention_mask": numpy.tile(MASK, 3)}, ValueError, r"1\.\.8.*\[2, 9\]"),
        ({"labels": IDS}, TypeError, "labels"),
        ({"token_type_ids": MASK}, TypeError, "token_type_ids"),
        ({"use_cache": True}, ValueError, "use_cache"),
    ],
)
def test_a_call_that_was_not_proven_is_refused(changes, error, text):
    with pytest.raises(error, match=text):
        text_model()(**{"input_ids": IDS, "attention_mask": MASK} | changes)


def test_a_missing_argument_is_named():
    with pytest.raises(TypeError, match="lacks attention_mask"):
        text_model()(IDS)


def test_a_program_of_one_shape_takes_other_batches_in_pieces():
    def program(x):
        assert x.shape == (2, 3) and x.dtype == "float32"
        return {"sum": x.sum(1), "all": (x,)}

    nested = {0: {"image": [Array(0, "x", "float32", batch_axis=0, calibrated=(0, 20))]}}
    net = NumpyModel(program, nested, [ShapeRange(((2, 3),))])
    x = numpy.arange(15.0).reshape(5, 3)
    output = net({"image": [x]})
    assert output["sum"].tolist() == [3, 12, 21, 30, 39] and output["all"][0].tolist() == x.tolist()
    for refused, text in ((x[:, :2], "shape"), (x[:0], "shape"), (x - 1, "calibrated"), (x + 1e300, "do not fit")):
        with pytest.raises(ValueError, match=text):
            net({"image": [refused]})
