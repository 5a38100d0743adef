"""A small generation job for fault injection."""

import contextlib
import threading

from fpfactory.storage import open_store
from tests.helpers import TINY_GENERATOR_FLAGS, kill_process_tree, start_subprocess, wait_for_subprocess, wait_until
from tests.proxy import FaultyProxy

GENERATE_JOB_ARGUMENTS = [
    "generate",
    *TINY_GENERATOR_FLAGS,
    "--identities",
    48,
    "--impressions",
    2,
    "--shard-identities",
    2,
]


def read_store_contents(location):
    store = open_store(location)
    return {key: store.read(key) for key in store.list_file_sizes()}


@contextlib.contextmanager
def start_blocked_job(cluster, minio, out, *flags, select_fault=lambda request: None):
    """Yield the job's driver and an event. Shard uploads after the second block until the event is set."""
    resume_event = threading.Event()
    uploads = []

    def block_shard_uploads(request):
        if request.command == "PUT" and ".tar" in request.path:
            uploads.append(request.path)
            if len(uploads) > 2:
                resume_event.wait()
        return select_fault(request)

    with FaultyProxy(minio.port, block_shard_uploads) as proxy:
        driver = start_subprocess(
            *GENERATE_JOB_ARGUMENTS, *flags, "--out", out, env=cluster.env | {"AWS_ENDPOINT_URL": proxy.endpoint}
        )
        try:
            wait_until(lambda: len(uploads) > 2 or driver.poll() is not None)
            assert driver.poll() is None, driver.stderr.read()
            yield driver, resume_event
        finally:
            kill_process_tree(driver)
            resume_event.set()


def wait_for_success(driver):
    result = wait_for_subprocess(driver)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr
