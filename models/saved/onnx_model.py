"""An exported model, run by ONNX Runtime. Nothing here imports torch."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from hcsoinn.models.saved.onnx_file import require
from hcsoinn.models.saved.predictor import Neighbour, Network, Predictor
from hcsoinn.utils.calibration import Calibration
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError, first_line

FORMAT = 1  # of the inputs, outputs and metadata
FORMAT_KEY = "hcsoinn_format"
INPUT = "pixels"
OUTPUTS = ("scores", "embedding")
CALIBRATED_OUTPUTS = ("probabilities", "known")


def as_metadata(network: Network, calibration: Calibration | None) -> dict[str, str]:
    """Every value is JSON."""
    preprocessing = network.preprocessing
    rule = {key: getattr(preprocessing, key) for key in ("size", "side", "crop_mode", "interpolation")}
    values = {
        FORMAT_KEY: FORMAT,
        "classes": network.classes,
        "head": network.head,
        "resize": rule,
        "preprocessing": asdict(preprocessing),
        "calibration": calibration and asdict(calibration),
    }
    return {key: json.dumps(value) for key, value in values.items()}


class OnnxNetwork(Network):
    batch_size = 4  # images that are decoded ahead

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        """With its `content`, the file need not have been written yet."""
        self.path, self.session = path, _open_session(path, content)
        metadata = self.session.get_modelmeta().custom_metadata_map
        if FORMAT_KEY not in metadata:
            raise UserError(f"{path}: this ONNX file was not written by export")
        if metadata[FORMAT_KEY] != str(FORMAT):
            raise UserError(f"{path} is of format {metadata[FORMAT_KEY]}, and this release reads {FORMAT}; upgrade")
        try:
            self._read(metadata)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}); export it again") from None

    def __call__(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One image at a time, which is faster than a batch, as its activations stay in the CPU's cache."""
        scores, embeddings = zip(*(self.session.run(OUTPUTS, {INPUT: one[None]}) for one in pixels), strict=True)
        return np.concatenate(scores), np.concatenate(embeddings)

    def calibration(self) -> Calibration:
        if self._calibration is None:
            raise UserError(f"{self.path} has no probability and known, as its model had no embeddings to fit them on")
        return self._calibration

    def nearest(self, embeddings: np.ndarray, count: int) -> list[list[Neighbour]]:
        raise UserError(f"{self.path} does not know the learned images; to have them named, ask the model's folder")

    def _read(self, metadata: dict[str, str]) -> None:
        self.classes, self.head, view, fitted = (
            json.loads(metadata[key]) for key in ("classes", "head", "preprocessing", "calibration")
        )
        self.preprocessing = Preprocessing(**view)
        self._calibration = Calibration(**fitted) if fitted else None
        shapes = {each.name: each.shape[1:] for each in (*self.session.get_inputs(), *self.session.get_outputs())}
        (self.width,), size = shapes["embedding"], self.preprocessing.size
        if shapes[INPUT] != [3, size, size] or shapes["scores"] != [len(self.classes)]:
            raise ValueError("its metadata does not fit its graph")


class OnnxModel(Predictor):
    """What `hcsoinn.load` gives for an exported file. It answers as its model did, and cannot be taught."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: tuple[int, int, int] | None = None
        self.reload()

    @property
    def head(self) -> str:
        return self._network.head

    def network(self) -> OnnxNetwork:
        return self._network

    def reload(self) -> bool:
        """Take up a file that was exported in this one's place since, and say whether there was one."""
        try:
            status = self.path.stat()
        except OSError as error:
            raise UserError(f"{self.path}: {error.strerror}") from None
        version = (status.st_ino, status.st_mtime_ns, status.st_size)
        if version == self._version:
            return False
        self._network, self._version = OnnxNetwork(self.path), version
        return True


def _open_session(path: Path, content: bytes | None) -> Any:
    require(path, "onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it would report to its maker
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors reach the user as our one line
    options.intra_op_num_threads = _thread_count()
    options.enable_mem_pattern = False  # which would hold a second set of buffers, and gain no time
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to decoding
    try:
        return onnxruntime.InferenceSession(content or path, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its errors share no base class
        raise UserError(f"{path}: cannot be read as an ONNX file ({first_line(error)})") from None


def _thread_count() -> int:
    """ONNX Runtime would count the machine's cores, and not those that this process may use."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdecimal() else os.process_cpu_count() or 1
