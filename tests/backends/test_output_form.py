"""An output that is put together from a graph's values is what a deep copy would give."""

import json
import pickle
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from bench_runner.backends.graph.skeleton import skeleton_of, take_apart
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.plain_form import PlainForm

pytestmark = pytest.mark.quick
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Result:
    scores: Any
    labels: Any = None


def form_of(output):
    values = []
    form = OutputForm(*skeleton_of(take_apart(output, values)), (), False)
    form.rebuild(values)
    return pickle.loads(pickle.dumps(form))


def test_each_call_gets_new_containers_of_the_same_classes():
    shared = [torch.zeros(1)]
    cases = [
        ({"pair": Pair(torch.zeros(1), [torch.zeros(1), "cat"])}, {"pair": Pair(0, [1, "cat"])}),
        (Result(torch.zeros(1), [3]), Result(0, [3])),
        (OrderedDict(a=torch.zeros(1), b={1, 2}), OrderedDict(a=0, b={1, 2})),
        ([shared, shared], [[0], [0]]),
    ]
    for output, expected in cases:
        form = form_of(output)
        assert repr(form.rebuild([0, 1])) == repr(expected)
        assert form.rebuild([0, 1]) is not form.rebuild([0, 1])
    first, second = form.rebuild([0])
    assert first is second


def test_a_model_output_has_its_items_and_attributes():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    form = form_of(outputs.BaseModelOutput(torch.zeros(1), attentions=(torch.zeros(1),)))
    rebuilt = form.rebuild([5, 6])
    assert type(rebuilt) is outputs.BaseModelOutput and rebuilt.hidden_states is None
    assert (rebuilt[0], rebuilt["attentions"], rebuilt.last_hidden_state, rebuilt.to_tuple()) == (5, (6,), 5, (5, (6,)))
    plain = PlainForm.from_json(json.loads(json.dumps(form.plain().to_json())))
    assert plain.rebuild([5, 6]) == {"last_hidden_state": 5, "attentions": (6,)}
    assert form_of([torch.zeros(1), {1, 2}]).plain() is None
