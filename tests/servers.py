"""Real servers on loopback: MinIO and a Ray cluster."""

import contextlib
import importlib.util
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import yaml

from tests.helpers import (
    REPOSITORY_ROOT,
    find_free_port,
    is_port_listening,
    kill_process_tree,
    run_subprocess,
    start_subprocess,
    wait_until,
)

S3_TEST_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "testaccesskey", "AWS_SECRET_ACCESS_KEY": "testsecretkey123"}
_LOW_OVERHEAD_ENVIRONMENT = {  # detect a dead node quickly, and minimize the CPU use of an idle cluster
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


class MinioServer:
    def __init__(self, data_directory):
        self.data_directory = data_directory
        self.port = find_free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        user, password = S3_TEST_CREDENTIALS.values()
        settings = {
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        command = ["minio", "server", self.data_directory, "--address", f"127.0.0.1:{self.port}", "--quiet"]
        self.process = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
        wait_until(self._is_ready)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{self.endpoint}/minio/health/cluster").status == 200

    def stop(self):
        kill_process_tree(self.process)


class RayCluster:
    """A head with two CPUs, on loopback. Its nodes hold the S3 keys, as a real cluster's would."""

    def __init__(self, endpoint, cpu_count=2, flags=(), env=None, port=None):
        port = port or find_free_port()
        dashboard_port = find_free_port()
        agent_port = find_free_port()
        # A submitted job joins the latest cluster that was started with its RAY_TMPDIR, so each cluster has its own.
        self._temporary_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._env = (
            S3_TEST_CREDENTIALS
            | _LOW_OVERHEAD_ENVIRONMENT
            | {"AWS_ENDPOINT_URL": endpoint, "RAY_TMPDIR": self._temporary_directory.name}
            | (env or {})
        )
        self.address = f"127.0.0.1:{port}"
        self.dashboard_url = f"http://127.0.0.1:{dashboard_port}"
        self.env = {"RAY_ADDRESS": self.address}
        self.nodes = []
        flags = [*flags, "--head", "--block", "--node-ip-address", "127.0.0.1", "--num-cpus", cpu_count, "--port", port]
        flags += ["--dashboard-port", dashboard_port, "--dashboard-agent-listen-port", agent_port]
        flags += ["--ray-client-server-port", find_free_port(), "--min-worker-port", 0, "--max-worker-port", 0]
        output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        head = start_subprocess(
            "start", *flags, "--object-store-memory", 10**8, program="ray", env=self._env, **output_options
        )
        self.nodes.append(head)
        wait_until(
            lambda: (is_port_listening(dashboard_port) and is_port_listening(agent_port)) or head.poll() is not None
        )
        assert head.poll() is None, "the Ray head did not start"

    def submit_job(self, *command, env=None, cwd=REPOSITORY_ROOT, **options):
        flags = ["job", "submit", "--address", self.dashboard_url, "--working-dir", "."]
        flags += ["--runtime-env-json", json.dumps({"env_vars": env or {}}), "--"]
        return run_subprocess(*flags, *command, program="ray", cwd=cwd, **options)

    def query_dashboard(self, path):
        """Return the dashboard's JSON response for `path`."""
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        return json.load(
            urllib.request.urlopen(urllib.request.Request(f"{self.dashboard_url}/{path}", headers=headers))
        )

    def count_nodes(self):
        time.sleep(0.5)  # tests poll this, and the query is expensive
        return sum(
            node["state"] == "ALIVE" for node in self.query_dashboard("api/v0/nodes")["data"]["result"]["result"]
        )

    def add_node(self):
        """Add a node with one CPU and one logical GPU, which has no device behind it."""
        self.nodes.append(
            start_subprocess("-m", "tests.ray_node", self.address, program="python", env=self._env, cwd=REPOSITORY_ROOT)
        )
        assert self.nodes[-1].stdout.readline() == "up\n", self.nodes[-1].stderr.read()

    def kill_node(self):
        kill_process_tree(self.nodes.pop())

    def find_processes(self, title, nodes=None):
        processes = []
        for node in nodes or self.nodes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(node.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if title in " ".join(child.cmdline()):
                            processes.append(child)
        return processes

    def stop(self):
        for node in reversed(self.nodes):
            kill_process_tree(node)
        self._temporary_directory.cleanup()


def start_autoscaling_cluster(endpoint, directory):
    """Start a head with no CPUs and Ray's real autoscaler, which launches up to two local nodes of one CPU."""
    port = find_free_port()
    head_id = "f" * 51 + "00000"
    provider = {
        "type": "external",
        "module": "tests.ray_node.LocalNodeProvider",
        "launch_multiple": True,
        "gcs_address": f"127.0.0.1:{port}",
        "use_node_id_as_ip": True,
    }
    worker = {"resources": {"CPU": 1, "object_store_memory": 10**8}, "min_workers": 0, "max_workers": 2}
    defaults = Path(importlib.util.find_spec("ray").origin).with_name("autoscaler") / "_private/readonly/defaults.yaml"
    config = yaml.safe_load(defaults.read_text()) | {
        "max_workers": 2,
        "idle_timeout_minutes": 0.25,
        "provider": provider | {"disable_node_updaters": True, "disable_launch_config_check": True},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}},
            "worker": worker | {"node_config": {}},
        },
    }
    config_path = directory / "cluster.yaml"
    config_path.write_text(json.dumps(config))
    env = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": head_id}
    env |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "AUTOSCALER_METRIC_PORT": str(find_free_port())}
    return RayCluster(endpoint, 0, ["--autoscaling-config", config_path], env, port)
