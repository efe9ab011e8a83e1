"""From PyTorch modules to one ONNX graph of standard operators, which holds nothing of the machine that made it."""

import io
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset20
from onnxscript.optimizer import optimize_ir
from torch import Tensor, nn

op: Any = opset20  # the first with Gelu; it also takes the Python values that its annotations refuse
BATCH = "batch"
NODE_BYTES = 1000  # more than the names, attributes and shapes of one operator take


class NotTraceable(Exception):
    """The code does something that a graph cannot, such as branching on its data."""


class _Call(nn.Module):
    """A function as a module, with the module that owns its weights."""

    def __init__(self, function: Callable, owner: nn.Module) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, batch: Tensor) -> object:
        return self.function(batch)


def trace(function: Callable, owner: nn.Module, example: Tensor, name: str, outputs: Sequence[str]) -> ir.Model:
    """The graph of a function of one batch, for any batch size. The example has at least two rows."""
    try:
        with _silenced(), torch.no_grad():
            program = torch.onnx.export(
                _Call(function, owner).eval(),
                (example,),
                input_names=[name],
                output_names=outputs,
                dynamic_shapes=({0: torch.export.Dim(BATCH)},),
                opset_version=op.version,
                custom_translation_table={torch.ops.aten._cdist_forward.default: _cdist},
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise NotTraceable from error
    assert program is not None
    model = program.model
    passes.RemoveUnusedNodesPass()(model)
    if (shape := model.graph.inputs[0].shape) and shape.is_static():
        raise NotTraceable from ValueError("it fixes the batch size, as len(x) does where x.shape[0] would not")
    return model


def append(model: ir.Model, other: ir.Model) -> None:
    """Feed the one output of `model` to `other`, whose outputs become those of `model`."""
    graph, outputs = model.graph, list(other.graph.outputs)
    other.graph.inputs[0].replace_all_uses_with(graph.outputs.pop())
    other.graph.outputs.clear()
    for name in list(other.graph.initializers):
        value = other.graph.initializers.pop(name)
        value.name = f"head.{name}"
        graph.register_initializer(value)
    nodes = list(other.graph)
    other.graph.remove(nodes)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    passes.NameFixPass()(model)


def transpose_weights(model: ir.Model) -> None:
    """Store each linear layer's weights as its product reads them, once however many passes share the layer."""
    for weight in list(model.graph.initializers.values()):
        readers = weight.consumers()
        if readers and all(map(_is_matrix_transpose, readers)):
            assert weight.const_value is not None
            array = weight.const_value.numpy().T
            weight.const_value, weight.shape = ir.tensor(array, name=weight.name), ir.Shape(array.shape)
            for node in readers:
                node.outputs[0].replace_all_uses_with(weight)
            model.graph.remove(readers, safe=True)


def finish(model: ir.Model) -> None:
    """Simplify the graph, and drop the exporter's notes: their stack traces name this machine's files."""
    with _silenced():
        optimize_ir(model)
    passes.ClearMetadataAndDocStringPass()(model)
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([BATCH, *value.shape[1:]])


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)


def most_bytes(model: ir.Model) -> int:
    """A bound on the size of the file, which cannot be measured once it is too large."""
    return weight_bytes(model) + NODE_BYTES * len(model.graph) + sum(map(len, model.metadata_props.values()))


def _cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: int | None = None) -> Any:
    """The exporter knows `torch.cdist` only as a matrix product, which is for p = 2 and many rows."""
    gaps = op.Abs(op.Sub(op.Unsqueeze(x1, [-2]), op.Unsqueeze(x2, [-3])))
    if p == math.inf:
        return op.ReduceMax(gaps, [-1], keepdims=0)
    return op.Pow(op.ReduceSum(op.Pow(gaps, p), [-1], keepdims=0), 1 / p)


def _is_matrix_transpose(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", ())) == [1, 0]


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporter warns of its own internals, and prints a whole graph when it fails."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
