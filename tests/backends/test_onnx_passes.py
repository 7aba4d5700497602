"""What is done to an ONNX graph for ONNX Runtime: its attention is fused, and its linear layers are quantized."""

import numpy
import pytest

from bench_runner.portable.parts import OnnxPart
from tests.harness import needs

pytestmark = [needs("onnxruntime", "onnxscript"), pytest.mark.quick]
RANDOM = numpy.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, dtype=numpy.float32)


def written(file, text, **weights):
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    for node in model.graph.node:
        node.name = f"{node.output[0]}#"
    onnx.save(onnx.shape_inference.infer_shapes(model), file)
    return file


def run(file, *inputs):
    from bench_runner.backends.onnxruntime.in_onnxruntime import OrtSession

    return OrtSession(file, 1, is_int8=False, has_torch_between=False, has_fixed_shapes=False)(*inputs)[0]


def operators_in(file):
    import onnx

    return [node.op_type for node in onnx.load(file).graph.node]


def error_between(values, expected):
    return numpy.linalg.norm(values - expected) / numpy.linalg.norm(expected)


def quantized(file, float_layers=(), has_row_scales=False):
    from bench_runner.backends.onnxruntime.dynamic_int8 import quantize_dynamic

    part = OnnxPart(file, {}, {}, {layer: [f"{layer}#"] for layer in float_layers})
    result = file.with_name(f"int8-{has_row_scales}.onnx")
    quantize_dynamic(part, result, float_layers, has_row_scales)
    return result


@pytest.mark.parametrize(
    ("keys", "mask", "axis", "is_fused"),
    [
        ("b,4,k", "b,1,1,k", -1, True),
        ("b,4,k", "q,k", 3, True),
        ("b,4,k", "1,4,q,k", -1, True),
        ("b,4,k", "b,1,q,1", -1, False),
        ("b,1,k", "q,k", -1, False),
        ("1,4,k", "q,k", -1, False),
        ("b,4,k", "q,k", 2, False),
    ],
)
def test_attention_keeps_its_values_and_is_fused_where_the_kernel_takes_it(tmp_path, keys, mask, axis, is_fused):
    from bench_runner.backends.onnxruntime.attention import with_fused_attention

    text = f"""g (float[b,4,q,8] Q, float[{keys},8] K, float[{keys},6] V, float[{mask}] M) => (float[b,4,q,6] Y) {{
        T = Transpose <perm = [0, 1, 3, 2]> (K)
        S = MatMul (Q, T)
        D = Div (S, root)
        A = Add (D, M)
        P = Softmax <axis = {axis}> (A)
        Y = MatMul (P, V)
    }}"""
    file = written(tmp_path / "part.onnx", text, root=numpy.array(3, numpy.float32))
    sizes = {"b": 2, "q": 5, "k": 7}
    inputs = [noise(*eval(shape, sizes)) for shape in ("b,4,q,8", f"{keys},8", f"{keys},6", mask)]
    fused = with_fused_attention(file)
    assert ("Attention" in operators_in(fused)) == is_fused
    assert error_between(run(fused, *inputs), run(file, *inputs)) < 1e-5


@pytest.mark.parametrize("has_row_scales", [False, True])
def test_each_form_of_linear_layer_is_quantized_unless_it_is_to_stay_in_float(tmp_path, has_row_scales):
    text = """g (float[n,16] X) => (float[n,16] Y) {
        product = MatMul (X, W)
        biased = Add (B, product)
        transposed = Gemm <transB = 1> (biased, W, B)
        halved = Gemm <alpha = 0.5> (transposed, W)
        kept = MatMul (halved, W)
        Y = MatMul (kept, W)
    }"""
    weight = noise(16, 16) / 4
    weight[:, 3] = 0
    file = written(tmp_path / "part.onnx", text, W=weight, B=noise(16))
    int8 = quantized(file, ["kept"], has_row_scales)
    products = [name for name in operators_in(int8) if "MatMul" in name or name == "Gemm"]
    assert products == ["MatMulIntegerToFloat"] * 2 + ["Gemm", "MatMul", "MatMulIntegerToFloat"]
    x = noise(9, 16)
    assert 1e-4 < error_between(run(int8, x), run(file, x)) < 0.05


def test_with_a_scale_for_each_row_a_large_row_does_not_coarsen_the_others(tmp_path):
    file = written(tmp_path / "part.onnx", "g (float[n,32] X) => (float[n,8] Y) { Y = MatMul (X, W) }", W=noise(32, 8))
    x = noise(4, 32) * numpy.array([[1], [1], [0], [1000]], numpy.float32)
    shared, by_row = (run(quantized(file, has_row_scales=choice), x)[:3] for choice in (False, True))
    expected = run(file, x)[:3]
    assert error_between(by_row, expected) < 0.02 and error_between(shared, expected) > 0.5


def test_an_lstm_is_quantized_beside_a_linear_layer(tmp_path):
    text = """g (float[t,1,8] X) => (float[t,1,1,8] Y) {
        product = MatMul (X, L)
        Y = LSTM <hidden_size = 8> (product, W, R)
    }"""
    file = written(tmp_path / "part.onnx", text, L=noise(8, 8) / 3, W=noise(1, 32, 8) / 3, R=noise(1, 32, 8) / 3)
    int8 = quantized(file)
    assert {"DynamicQuantizeLSTM", "MatMulIntegerToFloat"} < set(operators_in(int8))
    x = noise(5, 1, 8)
    assert 1e-4 < error_between(run(int8, x), run(file, x)) < 0.05
