"""8-bit weights for a network's graph, and 8-bit arithmetic for its linear layers.

Two things differ from the usual dynamic quantisation:
- Each token has a range of its own, and not the range of the batch. So no image's answer depends on its neighbours, and
  the few tokens of a ViT that are very large do not coarsen the rest.
- No sum can overflow. A CPU with AVX2 but no VNNI adds each two neighbouring products in 16 bits, so two neighbouring
  weights are kept within ±128 together: 255 · 128 < 2¹⁵. Unsigned weights would be safe too, at a third of the speed.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

MIDDLE = 128  # the byte that stands for zero in a layer's input
GELU_ZERO = 24  # the same after a GELU, whose values are never far below zero
SMALLEST = 4096  # weights of a layer; a smaller one, such as a router, gains nothing
TINY = 1e-20  # the least step, for a row of zeros

type Rounded = tuple[np.ndarray, np.ndarray]  # int8 levels and float32 steps, whose product is near the weights


def quantize(model: ir.Model) -> None:
    """Change a graph whose weights have been through `transpose_weights`."""
    graph = model.graph

    @cache
    def stored(weight: ir.Value, rounded: Callable[[np.ndarray], Rounded]) -> tuple[ir.Value, ir.Value]:
        assert weight.const_value is not None
        levels, steps = rounded(weight.const_value.numpy())
        return _constant(graph, f"{weight.name}.int8", levels), _constant(graph, f"{weight.name}.steps", steps)

    for node in list(graph):
        if node.op_type not in ("MatMul", "Conv") or not _is_large_weight(weight := node.inputs[1]):
            continue
        tape, x = ir.tape.Tape(), node.inputs[0]
        assert x is not None and weight is not None
        if node.op_type == "Conv":  # It is still computed in float32, so only the file shrinks.
            node.replace_input_with(1, _from_bytes(tape, *stored(weight, round_filters)))
        else:
            node.outputs[0].replace_all_uses_with(_integer_product(tape, x, *stored(weight, round_matrix)))
        graph.insert_before(node, tape.nodes)
    RemoveUnusedNodesPass()(model)


def round_matrix(weight: np.ndarray) -> Rounded:
    """[inputs, outputs], with a step for each output. Rounding adds at most 1 to the sum of a pair, which makes 128."""
    pairs = weight[:-1:2] + weight[1::2]
    return _rounded(weight, np.maximum(np.abs(weight).max(axis=0), np.abs(pairs).max(axis=0)))


def round_filters(weight: np.ndarray) -> Rounded:
    """[outputs, inputs, height, width], with a step for each output."""
    return _rounded(weight, np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True))


def _rounded(weight: np.ndarray, peaks: np.ndarray) -> Rounded:
    steps = np.maximum(peaks / 127, TINY)
    return np.rint(weight / steps).astype(np.int8, order="C"), steps


def _integer_product(tape: ir.tape.Tape, x: ir.Value, levels: ir.Value, steps: ir.Value) -> ir.Value:
    """x [..., inputs] times weights [inputs, outputs], with each row of x rounded to bytes on a scale of its own."""
    producer = x.producer()
    zero = GELU_ZERO if producer and producer.op_type == "Gelu" else MIDDLE
    last_axis, zero_byte = _literal(tape, [-1], np.int64), _literal(tape, zero, np.uint8)
    above = tape.op("Div", [tape.op("ReduceMax", [x, last_axis]), _literal(tape, 255 - zero)])
    below = tape.op("Div", [tape.op("ReduceMin", [x, last_axis]), _literal(tape, -zero)])
    row_steps = tape.op("Max", [above, below, _literal(tape, TINY)])  # [..., 1]
    rows = tape.op("QuantizeLinear", [tape.op("Div", [x, row_steps]), _literal(tape, 1), zero_byte])
    sums = tape.op("MatMulInteger", [rows, levels, zero_byte])
    sums = tape.op("Cast", [sums], {"to": ir.DataType.FLOAT})
    return tape.op("Mul", [tape.op("Mul", [sums, steps]), row_steps])


def _from_bytes(tape: ir.tape.Tape, levels: ir.Value, steps: ir.Value) -> ir.Value:
    """A runtime works this out once, as it loads the file. It would repeat a DequantizeLinear for each batch."""
    return tape.op("Mul", [tape.op("Cast", [levels], {"to": ir.DataType.FLOAT}), steps])


def _is_large_weight(value: ir.Value | None) -> bool:
    if value is None or not value.is_initializer() or (tensor := value.const_value) is None:
        return False
    return tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) > 1 and tensor.size >= SMALLEST


def _literal(tape: ir.tape.Tape, value: Any, dtype: type = np.float32) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value, dtype))})


def _constant(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value
