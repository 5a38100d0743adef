"""An ONNX model's files: the graph, and the external weight files that the graph refers to."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fpfactory.core.errors import FactoryError, import_extra
from fpfactory.storage import fetch_file

_FATAL_LOG_SEVERITY = 4


class OnnxModel(NamedTuple):
    """The contents of a model's files."""

    graph: bytes
    weight_files: dict[str, bytes]  # by path relative to the graph's directory

    @property
    def hash(self) -> str:
        """The SHA-256 of the graph's bytes, followed by the SHA-256 of each weight file."""
        digest = hashlib.sha256(self.graph)
        for _, content in sorted(self.weight_files.items()):
            digest.update(hashlib.sha256(content).digest())
        return digest.hexdigest()

    def write_files(self, directory: Path) -> Path:
        """Write every file under `directory`, and return the graph's path."""
        graph_name = f"{self.hash}.onnx"  # cannot collide with a weight file's name
        for name, content in {**self.weight_files, graph_name: self.graph}.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        return directory / graph_name


def _find_weight_paths(message: Any) -> Iterator[str]:
    """Yield the location of each external tensor in a protobuf message, including subgraphs and attributes."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _find_weight_paths(child)


def _read_weight_file(model_uri: str, relative_path: str) -> bytes:
    path = PurePosixPath(relative_path)
    if path.is_absolute() or ".." in path.parts:
        raise FactoryError(f"{model_uri} refers to weights at {relative_path}, outside its directory: export it again")
    directory, separator, _ = model_uri.rpartition("/")
    try:
        with fetch_file(f"{directory}{separator}{path}") as local_path:
            return local_path.read_bytes()
    except FactoryError as error:
        raise FactoryError(f"{model_uri} needs its weight file {path} in the same directory: {error}") from None


def read_onnx_model(uri: str) -> OnnxModel:
    """Read the model at a path or s3:// URI. Weight paths are relative to `uri`, not to the working directory."""
    onnx = import_extra("onnx", "onnx")
    from google.protobuf.message import DecodeError

    with fetch_file(uri) as path:
        graph = path.read_bytes()
    try:
        weight_paths = set(_find_weight_paths(onnx.load_model_from_string(graph)))
    except DecodeError as error:
        raise FactoryError(f"{uri} is not an ONNX network: {error}") from None
    return OnnxModel(graph, {name: _read_weight_file(uri, name) for name in sorted(weight_paths)})


def create_inference_session(uri: str, model: OnnxModel) -> Any:
    """Load `model`, which was read from `uri`, into onnxruntime on the CPU."""
    runtime = import_extra("onnxruntime", "onnx")
    runtime.set_default_logger_severity(_FATAL_LOG_SEVERITY)  # it also raises every error that it would log
    # Given bytes instead of a path, onnxruntime reads external weights from the working directory.
    with tempfile.TemporaryDirectory() as directory:
        graph_path = model.write_files(Path(directory))
        try:
            return runtime.InferenceSession(graph_path, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise FactoryError(f"{uri} is not an ONNX network, or its weights are damaged: {error}") from None
