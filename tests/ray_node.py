"""Additional Ray nodes on this machine, started as `ray.cluster_utils` does it.

`ray start --address` needs the setting that opens Ray to other machines, and the tests stay on loopback.

Each node has its own runtime environment directory, as it would on its own disk. A joining node deletes the job's code
from that directory and unpacks it again, which in a shared directory would break the workers of the other nodes.
"""

import signal
import sys
import uuid
from unittest import mock

from ray._private import ray_constants
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


def patch_runtime_env_directory():
    return mock.patch.object(ray_constants, "DEFAULT_RUNTIME_ENV_DIR_NAME", f"runtime_resources_{uuid.uuid4().hex}")


class LocalNodeProvider(FakeMultiNodeProvider):
    """Starts the autoscaler's nodes."""

    def _create_node_with_resources_and_labels(self, *arguments):
        with self.lock, patch_runtime_env_directory():
            super()._create_node_with_resources_and_labels(*arguments)


if __name__ == "__main__":
    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    resources = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 10**8}
    with patch_runtime_env_directory():
        node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **resources, **ports))
    print("up", flush=True)
    signal.pause()
