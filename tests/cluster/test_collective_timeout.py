"""The timeout of the real process group, on a private Ray and on a cluster."""

import pytest

from tests.helpers import run_subprocess

PROGRAM = """
import sys
from fpfactory.cluster.session import connect_cluster
from fpfactory.cluster.train import WorkerGroupSpec, run_worker_group
from fpfactory.config.recipes import ComputeConfig
from fpfactory.storage import open_store

store = open_store(sys.argv[1])

def write_timeout(device, report):
    import torch

    backend = torch.distributed.group.WORLD._get_backend(torch.device(device))
    store.write("timeout", str(backend.options._timeout.total_seconds()).encode())

with connect_cluster(ComputeConfig(workers=1, gpus=0), [store]) as cluster:
    run_worker_group(cluster, WorkerGroupSpec(write_timeout, store, [1], lambda: 0))
"""


@pytest.mark.parametrize("is_private", [True, False])
def test_ranks_wait_24_hours_for_a_collective(request, tmp_path, is_private):
    environment = {} if is_private else request.getfixturevalue("cluster").env
    run_subprocess("-c", PROGRAM, tmp_path / "run", program="python", env=environment)
    assert float((tmp_path / "run/timeout").read_text()) == 24 * 3600
