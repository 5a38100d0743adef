import hashlib
import pickle
from pathlib import Path
from typing import NamedTuple

import pytest

from fpfactory.audit import html_report
from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.dataset.dataset import Dataset
from fpfactory.imaging.hashing import hash_pixels
from fpfactory.matching.nbis import NbisBackend
from tests.audit.helpers import ingest_fingers_unchecked
from tests.helpers import run_cli


class GeneratedFingers(NamedTuple):
    directory: Path
    images: list  # [finger][impression]


def _cache_method(patch, owner_class, method_name, compute_key):
    method = getattr(owner_class, method_name)
    results = {}

    def call_cached(*arguments):
        digest = hashlib.sha256(pickle.dumps(compute_key(*arguments))).digest()
        if digest not in results:
            results[digest] = method(*arguments)
        return results[digest]

    patch.setattr(owner_class, method_name, call_cached)


@pytest.fixture(scope="module", autouse=True)
def cached_feature_extraction():
    """Cache two methods that depend only on their cache keys, because the tests audit the same prints repeatedly."""
    with pytest.MonkeyPatch.context() as patch:
        _cache_method(
            patch,
            AuditFeatureExtractor,
            "embed_images",
            lambda self, images: (self.recognizer.hash, [*map(hash_pixels, images)]),
        )
        _cache_method(
            patch, NbisBackend, "extract_template_and_quality", lambda _, pixels, dpi: (hash_pixels(pixels), dpi)
        )
        yield


@pytest.fixture
def with_html_report():
    """Enable report.html. Other tests skip it, because its plots take a second or two."""


@pytest.fixture(autouse=True)
def without_html_report(request, monkeypatch):
    if "with_html_report" not in request.fixturenames:
        monkeypatch.setattr(html_report, "render_audit_page", lambda report: b"")


def _generate_fingers(directory, finger_count, impression_count, seed):
    flags = ["--identities", finger_count, "--impressions", impression_count, "--seed", seed, "--hardship", 0]
    run_cli("generate", "--generator", "procedural", "--no-ray", "--out", directory, *flags)
    dataset = Dataset(directory)
    images = [[sample.image for sample in dataset.finger(identity)] for identity in range(finger_count)]
    return GeneratedFingers(directory, images)


@pytest.fixture(scope="session")
def real_images(tmp_path_factory):
    """Procedural substitutes for real prints: 20 fingers × 3 impressions."""
    return _generate_fingers(tmp_path_factory.mktemp("real_images"), 20, 3, seed=81).images


@pytest.fixture(scope="session")
def gallery_path(tmp_path_factory, real_images):
    """An ingested dataset of `real_images`, without each finger's last impression."""
    return ingest_fingers_unchecked(tmp_path_factory.mktemp("real") / "real", [finger[:2] for finger in real_images])


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """A generated dataset of 10 fingers × 2 impressions."""
    return _generate_fingers(tmp_path_factory.mktemp("synthetic"), 10, 2, seed=82)
