import numpy as np
import pytest

from fpfactory import Synthesizer
from tests.audit.helpers import get_audit_error, read_audit_report
from tests.helpers import run_cli, save_finger_images


@pytest.mark.slow
def test_a_latent_print_on_the_platen_does_not_leak_into_the_generated_prints(tmp_path, real_images, gallery_path):
    """Every scan has the same faint print of real finger 0 beside the scanned finger."""
    latent_image = (230 - (real_images[0][2].max() - real_images[0][2]) * 0.4).astype(np.uint8)
    samples = Synthesizer(generators="procedural", seed=83, impressions=1, hardship=0).fingers(range(8))
    fingers = [[np.hstack([sample.image[:, 64:-64], latent_image])] for sample in samples]
    image_directory = save_finger_images(tmp_path / "scans", fingers)
    ingested_path = tmp_path / "ingested"
    model_path = tmp_path / "model"
    generated_path = tmp_path / "generated"
    ingest_flags = ["--dpi", 500, "--size", "native", "--names", "{subject}/{}", "--no-check-labels", "--no-ray"]
    run_cli("ingest", image_directory, *ingest_flags, "--out", ingested_path)
    run_cli("train-generator", "--data", ingested_path, "--steps", 1, "--batch", 4, "--no-ray", "--out", model_path)
    generate_flags = ["--identities", 8, "--impressions", 1, "--no-ray"]
    run_cli("generate", "--generator", model_path, *generate_flags, "--out", generated_path)

    def find_leaks(dataset_path):
        audit_path = dataset_path.with_suffix(".audit")
        get_audit_error(dataset_path, audit_path, "--real", gallery_path, "--judge", "nbis", "--budget", 1000)
        return read_audit_report(audit_path).leakage.flagged

    assert len(find_leaks(ingested_path)) >= 6
    assert not find_leaks(generated_path)
