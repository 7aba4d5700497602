"""An export gives the original's result, or raises, on inputs that it was not built on."""

import pytest

from tests.exporting.folders import alone
from tests.harness import VERIFIED, needs, tricky
from tests.hub.tiny import saved

MASKED = "[[batch,6,8],{shape:[batch,6],dtype:bool}]"
ONNXRUNTIME, OPENVINO = (pytest.param(name, marks=needs(name)) for name in ("onnxruntime", "openvino"))


def assert_like_the_original(inputs, unproven):
    """`inputs` is code that gives a list of calls. `unproven` of them go to the original."""
    alone(f"""
        warnings.filterwarnings("ignore", ".*no speed-up")
        torch.manual_seed(1)
        net, eager = model.load(), original()
        for inputs in {inputs}:
            with torch.no_grad():
                torch.testing.assert_close(net(*inputs), eager(*inputs), atol=1e-4, rtol=1e-4, equal_nan=True)
        assert net.runner.unproven_calls == {unproven}, net.runner.unproven_calls
    """)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (
            tricky("SkipsFullMask", MASKED),
            "[(torch.randn(2, 6, 8), torch.arange(6) < torch.tensor([[6], [n]])) for n in (6, 2)]",
        ),
        (
            [*tricky("LoopsOverLengths", "[[batch,4,chunk],{shape:[batch],dtype:int64,fill:chunk}]"), "chunk_size=32"],
            "[(torch.randn(2, 4, 32), torch.tensor([32, n])) for n in (32, 5)]",
        ),
        (
            [*tricky("FindsNothingInNoise", "[batch,3,32,32]"), "batch_size=1", "verify.enabled=false"],
            "[(torch.full((1, 3, 32, 32), x),) for x in (0.0, 2.5)]",
        ),
    ],
    ids=["a mask", "lengths", "a count"],
)
@pytest.mark.slow
def test_a_trace_is_guarded(exported_from, model, inputs):
    made = exported_from(*VERIFIED, "batch_size=2", *model, "suite=inference", "optimize=jit")
    assert any("tricky_models.py:" in warning for warning in made["warnings"])
    assert_like_the_original(inputs, unproven=1)


@pytest.mark.parametrize("mode", ["jit", ONNXRUNTIME])
@pytest.mark.slow
def test_torchs_own_encoder_gives_what_it_does_for_padding(exported_from, mode):
    model = tricky("PaddedEncoder", "[[batch,6,8],{shape:[batch,6],dtype:bool,fill:false}]")
    exported_from(*VERIFIED, *model, "suite=inference", "batch_size=2", f"optimize={mode}")
    masks = "([0, 0, 0, 0, 1, 1], [1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0])"
    assert_like_the_original(f"[(torch.randn(2, 6, 8), torch.tensor([m, [0] * 6]).bool()) for m in {masks}]", 0)


@pytest.mark.parametrize("mode", [ONNXRUNTIME, OPENVINO])
@pytest.mark.slow
def test_a_query_that_sees_nothing(exported_from, mode):
    model = tricky("CausalWithPadding", "[[batch,8,16],{shape:[batch,8],dtype:bool}]")
    exported_from(*VERIFIED, *model, "suite=inference", f"optimize={mode}")
    assert_like_the_original("[(torch.randn(1, 8, 16), torch.arange(8)[None] >= 3)]", unproven=0)
    assert_like_the_original("[(torch.full((1, 8, 16), torch.nan), torch.ones(1, 8).bool())]", unproven=1)


@pytest.mark.parametrize("mode", [ONNXRUNTIME, OPENVINO])
@pytest.mark.slow
def test_an_id_out_of_range_raises_as_in_eager(exported_from, mode):
    exported_from(*tricky("Tokens", "{shape:[batch,4],dtype:int64,high:50}"), "suite=inference", f"optimize={mode}")
    alone("""
        import pytest
        for bad in (50, 9000, -1, 2**32 + 1):
            with pytest.raises(IndexError):
                model.load()(torch.tensor([[1, 2, bad, 3]]))
    """)


@pytest.mark.parametrize("how", ["ignores the mask", "counts from the left", "clamps"])
def test_the_check_tries_padding_and_large_values(sweep, how):
    rows = sweep(
        *VERIFIED, *tricky("Pools", MASKED, how=f"right,'{how}'"), "suite=inference", "variants=[model.kwargs.how]"
    )
    assert rows[1]["status"] == "mismatch" and " for " in rows[1]["error"] and rows[1]["relative_error"] < 1e-6


@pytest.mark.parametrize("model", [{"shape": "{key:[batch,8],query:[batch,8]}"}, {"example": "cooled"}])
@pytest.mark.slow
def test_arguments_are_bound_as_forward_binds_them(exported_from, model):
    exported_from(*tricky("QueryAndKey", **model), "suite=inference", "optimize=jit")
    alone(f"""
        warnings.filterwarnings("ignore", ".*no speed-up")
        net, eager = model.load(), original().inner
        q, k = torch.randn(2, 1, 8)
        calls = [((q, k), {{}}), ((q,), {{"key": k}}), ((q, k, 0.25), {{}}), ((), dict(key=k, query=q, temperature=1))]
        for given, named in calls:
            assert error(net(*given, **named), eager(*given, **named)) < 1e-6
        assert net.runner.unproven_calls == {3 if "example" in model else 1}
    """)


@pytest.mark.slow
def test_a_batch_whose_items_interact_is_not_cut(exported_from):
    exported_from(*tricky("ScalesByBatchPeak", example="eight_bit"), "batch_size=2", "suite=inference", "optimize=jit")
    assert_like_the_original("[(torch.rand(4, 3, 32, 32) * torch.tensor([1, 1, 0.1, 0.1]).view(4, 1, 1, 1),)]", 0)


@pytest.mark.parametrize("mode", [ONNXRUNTIME, OPENVINO])
@pytest.mark.slow
def test_a_buffer_that_is_assigned_carries_on(exported_from, mode):
    exported_from(*VERIFIED, *tricky("AssignsItsBuffer", "[batch,2,4]"), "suite=inference", f"optimize={mode}")
    assert_like_the_original("[(torch.randn(1, 2, 4),) for _ in range(9)]", unproven=0)


@needs("onnxruntime")
@pytest.mark.slow
def test_a_plain_argument_gets_a_graph_of_its_own(sweep):
    model = tricky("InBlocks", example="blocks")
    rows = sweep(*model, "chunk_size=47,1", "suite=inference", "optimize=onnxruntime")
    assert [row["layers_by_type"]["fp32"] for row in rows] == [2, 48] and not rows[1]["export_reused"]


@pytest.mark.slow
def test_a_traced_training_step_follows_attributes(exported_from):
    exported_from(*tricky("Tempered", "[batch,8]"), "suite=train", "optimize=jit", "batch_size=4")
    alone("""
        warnings.simplefilter("ignore")
        net, x = model.load(), torch.randn(4, 8)
        step = model.wrap(net, torch.optim.SGD(net.parameters(), 0.0), lambda forward, x: forward(x).square().mean())
        first = [step(x) for _ in range(3)][-1]
        net.temperature = 2.0
        assert error(step(x), first / 4) < 1e-6
        net.temperature, net.schedule["gain"] = 1.0, 3.0
        assert error(step(x), first * 9) < 1e-6
    """)


@pytest.mark.slow
def test_accumulation_refuses_a_model_with_batch_statistics(exported_from):
    exported_from(*tricky("Tempered", "[batch,8]"), "suite=train", "suite.train.accumulate=2", "batch_size=4")
    alone("""
        import pytest
        net = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4))
        with pytest.raises(ValueError, match="BatchNorm"):
            model.wrap(net, torch.optim.SGD(net.parameters(), 0.1), lambda forward, x: forward(x).sum())
    """)


def test_fp16_that_overflows_runs_the_original(exported_from):
    exported_from(*tricky("Tempered", "[batch,8]"), "suite=inference", "precision=fp16")
    assert_like_the_original("[(torch.full((1, 8), 1e6),)]", unproven=1)


@needs("transformers")
@pytest.mark.slow
def test_a_hub_model_takes_its_own_arguments_and_shorter_input_without_us(exported_from):
    exported_from(*saved("BertForSequenceClassification"), "suite=inference", "chunk_size=8", "optimize=jit")
    alone("""
        import transformers
        warnings.filterwarnings("ignore", ".*no speed-up")
        net, name = model.load(), "BertForSequenceClassification"
        eager = getattr(transformers, name).from_pretrained(name)
        for length in (8, 5):
            ids, mask = torch.randint(5, 60, (1, length)), (torch.arange(length) < 3).long()[None]
            for given in ((ids, mask, 1 - mask), (ids, mask)):
                found = net(*given)
                assert error(found["logits"] if isinstance(found, dict) else found, eager(*given).logits) < 1e-5
    """)
