"""Runs audits with the smallest settings."""

from fpfactory.audit.report import AuditReport
from fpfactory.storage import open_store
from tests.helpers import get_cli_error, run_cli, save_finger_images


def ingest_fingers_unchecked(output_directory, fingers):
    """Ingest images [finger][impression] without checking their labels, and return `output_directory`."""
    image_directory = save_finger_images(output_directory.with_name("scans"), fingers)
    flags = ["--dpi", 500, "--names", "{subject}/{}", "--no-check-labels", "--no-ray"]
    run_cli("ingest", image_directory, *flags, "--out", output_directory)
    return output_directory


def build_audit_arguments(dataset_path, output_directory, *flags):
    return "audit", dataset_path, "--sample", 8, "--budget", 0, "--no-ray", "--out", output_directory, *flags


def read_audit_report(output_directory):
    return AuditReport.load(open_store(output_directory), AuditReport.KEY)


def get_audit_error(dataset_path, output_directory, *flags):
    """Return the error line of an audit that must fail."""
    return get_cli_error(*build_audit_arguments(dataset_path, output_directory, *flags))


def run_successful_audit(dataset_path, output_directory, *flags):
    """Return the report of an audit that must exit with 0."""
    run_cli(*build_audit_arguments(dataset_path, output_directory, *flags))
    return read_audit_report(output_directory)


def run_inconclusive_audit(dataset_path, output_directory, *flags):
    """Return the report of an audit that must be inconclusive."""
    assert "is inconclusive" in get_audit_error(dataset_path, output_directory, *flags)
    return read_audit_report(output_directory)
