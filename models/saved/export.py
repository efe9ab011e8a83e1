"""`export`: a model as one ONNX file. The graph is traced from the code that `predict` runs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hcsoinn import __version__
from hcsoinn.models.saved import onnx_graph
from hcsoinn.models.saved.export_check import Samples, check_export
from hcsoinn.models.saved.model import TorchNetwork
from hcsoinn.models.saved.onnx_file import PRODUCER, check_destination
from hcsoinn.models.saved.onnx_int8 import quantize
from hcsoinn.models.saved.onnx_model import CALIBRATED_OUTPUTS, INPUT, OUTPUTS, OnnxNetwork, as_metadata
from hcsoinn.models.saved.predicting import calibration_or_notice
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage.files import replacing

MAX_BYTES = 2**31 - 1  # of a protocol buffer, which an ONNX file is


def export_model(network: TorchNetwork, path: Path, int8: bool = False, photos: Sequence[str] = ()) -> None:
    """The network is float32, on the CPU. The file is checked on the photos, or on some that the model has learned."""
    if network.state.learner.embed_batch_size:
        raise UserError(
            f"{network.state.folder} cannot be exported: its answers depend on the batch, as with batchwise_prompt"
        )
    samples = Samples.of(network, photos, int8)
    content, calibration = _build(network, int8)
    agreement = check_export(OnnxNetwork(path, content), network, calibration, samples, int8)
    check_destination(path)  # again, as some time has passed
    with replacing(path) as file:
        file.write(content)
    log.info(f"Saved {path} ({len(content) / 1e6:,.1f} MB). Classes: {len(network.classes)}. Head: {network.head}.")
    log.info(agreement)
    log.info("It holds the weights, the class names and what the head keeps of the embeddings, and no photo or path.")


def _build(network: TorchNetwork, int8: bool) -> tuple[bytes, Calibration | None]:
    """The head goes first: it is quick to trace, and the likelier to be refused."""
    learner, side = network.state.learner, network.preprocessing.size
    pixels = torch.zeros(2, 3, side, side, dtype=torch.uint8)
    with _WeightsInUse() as weights, torch.no_grad():
        features = network.features(pixels[:1]).repeat(2, 1, 1)
    network_bytes = weights.count_bytes(int8)
    _check_size(network, network_bytes, network.state.pipeline.heads[network.head].export_bytes(), int8)

    calibration = calibration_or_notice(network)
    try:
        head = trace_head(network, calibration, features)
    except onnx_graph.NotTraceable as error:
        advice = "; choose another with --head" if len(network.state.pipeline.heads) > 1 else ""
        raise UserError(f"the head {network.head} cannot be exported ({_cause(error)}){advice}") from None
    _check_size(network, network_bytes, head_bytes := onnx_graph.weight_bytes(head), int8)

    try:
        model = onnx_graph.trace(network.features, learner, pixels, INPUT, ["features"])
    except onnx_graph.NotTraceable as error:
        raise UserError(f"the network of {network.state.folder} cannot be exported ({_cause(error)})") from None
    onnx_graph.transpose_weights(model)
    if int8:
        quantize(model)  # not the head, where whitening would magnify the rounding
    onnx_graph.append(model, head)
    onnx_graph.finish(model)
    model.producer_name, model.producer_version = PRODUCER, __version__
    model.metadata_props.clear()
    model.metadata_props.update(as_metadata(network, calibration))
    _check_size(network, onnx_graph.most_bytes(model) - head_bytes, head_bytes, int8)
    return ir.to_proto(model).SerializeToString(), calibration


def trace_head(network: TorchNetwork, calibration: Calibration | None, features: Tensor) -> ir.Model:
    """From features [n, segments, width] to the file's outputs."""
    state = network.state.copy()  # the original stays as `predict` has it, for the check
    state.pipeline.heads[network.head].prepare_export()
    outputs = partial(_outputs, partial(state.scores, head=network.head), calibration)
    with torch.no_grad():
        outputs(features)  # What a head works out on first use is then a constant of the graph.
    names = (*OUTPUTS, *CALIBRATED_OUTPUTS) if calibration else OUTPUTS
    return onnx_graph.trace(outputs, nn.Module(), features, "features", names)


def _outputs(head: Callable[[Tensor], Tensor], calibration: Calibration | None, features: Tensor) -> list[Tensor]:
    scores = head(features).float()
    outputs = [scores, features.flatten(1)]
    if calibration:
        top = scores.amax(dim=1, keepdim=True)
        outputs += [((scores - top) / calibration.temperature).softmax(dim=1), top[:, 0] >= calibration.threshold()]
    return outputs


class _WeightsInUse(TorchFunctionMode):
    """Notes the parameters that a pass reads. A learner may hold others, such as the network of its last task."""

    def __init__(self) -> None:
        super().__init__()
        self.used: dict[int, Tensor] = {}

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.used |= {id(each): each for each in (*args, *kwargs.values()) if isinstance(each, nn.Parameter)}
        return function(*args, **kwargs)

    def count_bytes(self, int8: bool) -> int:
        return sum(each.numel() if int8 else each.nbytes for each in self.used.values())


def _check_size(network: TorchNetwork, network_bytes: int, head_bytes: int, int8: bool) -> None:
    if network_bytes + head_bytes <= MAX_BYTES:
        return
    advice = "; with --int8 it may fit" if not int8 and network_bytes / 4 + head_bytes <= MAX_BYTES else ""
    raise UserError(
        f"{network.state.folder} is too large for an ONNX file, which holds 2 GB: its network takes "
        f"{network_bytes / 2**30:.2f} GB, and its head at least {head_bytes / 2**30:.2f} GB{advice}"
    )


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return first_line(error)
