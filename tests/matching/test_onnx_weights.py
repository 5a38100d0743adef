import pickle

import numpy as np
import onnx
import onnx.parser
import pytest

from fpfactory import FactoryError
from fpfactory.matching.backend import open_matcher_backend
from fpfactory.storage import open_store

PIXELS = np.random.default_rng(9).integers(0, 256, (32, 32), np.uint8)


def save_model(directory, seed):
    """Save a linear network with external weights, and return its embedding of `PIXELS`."""
    weights = np.random.default_rng(seed).normal(size=(32 * 32, 8)).astype(np.float32)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    linear (float[n, 32, 32] image) => (float[n, 8] vector) { rows = Flatten(image) vector = MatMul(rows, weights) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    directory.mkdir()
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    embedding = PIXELS.ravel() @ weights
    return embedding / np.linalg.norm(embedding)


def test_weights_come_from_the_models_directory(tmp_path, bucket, monkeypatch):
    save_model(tmp_path / "baseline", seed=0)
    expected = save_model(tmp_path / "candidate", seed=1)
    for path in (tmp_path / "candidate").iterdir():
        open_store(bucket).write(path.name, path.read_bytes())
    monkeypatch.chdir(tmp_path / "baseline")
    backends = [open_matcher_backend("../candidate/model.onnx"), open_matcher_backend(f"{bucket}/model.onnx")]
    backends.append(pickle.loads(pickle.dumps(backends[0])))
    for backend in backends:
        assert backend.extract_template(PIXELS, 500).embedding == pytest.approx(expected, abs=1e-5)
        assert backend.hash == backends[0].hash != open_matcher_backend("model.onnx").hash

    (tmp_path / "candidate/model.onnx.data").write_bytes(b"truncated")
    with pytest.raises(FactoryError, match="weights are damaged"):
        open_matcher_backend("../candidate/model.onnx")
    (tmp_path / "candidate/model.onnx.data").unlink()
    with pytest.raises(FactoryError, match=r"needs its weight file model\.onnx\.data"):
        open_matcher_backend("../candidate/model.onnx")
