"""The nodes that a job runs on, and the resources that each of its workers reserves."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from fpfactory.runtime.process import MAX_WORKER_CPUS

NODE_ID_LABEL = "ray.io/node-id"


class ClusterNode(NamedTuple):
    """The total resources of a node. `id` and `name` are Ray's, and are empty without Ray."""

    cpu_count: int
    gpu_count: int
    id: str = ""
    name: str = ""


def list_live_nodes() -> list[ClusterNode]:
    """Return the live nodes of the connected Ray cluster."""
    import ray

    return [
        ClusterNode(
            int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)), node["NodeID"], node["NodeName"]
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


@dataclass(frozen=True)
class Cluster:
    """Where the workers of a job run.

    Args:
        uses_ray: Whether the workers run on Ray, rather than in this process.
        uses_gpu: Whether each worker reserves a GPU.
        requested_workers: The value of --workers or --gpus, or None for the default.
        pinned_node: The only node that may run workers. Without one, the set of nodes may change during the job.
        is_private: Whether this job started the Ray instance for itself.
        thread_count: The number of worker threads that `map_tasks` runs without Ray.
    """

    uses_ray: bool
    uses_gpu: bool
    requested_workers: int | None
    pinned_node: ClusterNode | None = None
    is_private: bool = False
    thread_count: int = 1

    @property
    def device(self) -> str:
        """The torch device of a worker."""
        return "cuda" if self.uses_gpu else "cpu"

    @property
    def resource_name(self) -> str:
        """The Ray resource that limits the number of workers."""
        return "GPU" if self.uses_gpu else "CPU"

    def to_cpu_cluster(self) -> Self:
        """Return this cluster with one worker per CPU if it uses GPUs, for a stage that needs no GPU."""
        return replace(self, uses_gpu=False, requested_workers=None) if self.uses_gpu else self

    def list_eligible_nodes(self) -> list[ClusterNode]:
        """Return the current nodes that could hold a worker, whether or not they are busy."""
        if self.pinned_node:
            return [self.pinned_node]
        return [node for node in list_live_nodes() if self._count_node_slots(node, 1)]

    def _count_node_slots(self, node: ClusterNode, cpus_per_worker: int) -> int:
        """Count the workers that fit on `node`. A pinned head without CPUs holds one, since the files are there."""
        slot_count = node.cpu_count // cpus_per_worker if node.cpu_count or not self.pinned_node else 1
        return min(slot_count, node.gpu_count) if self.uses_gpu else slot_count

    def count_worker_slots(self) -> int:
        """Count the workers with one CPU that fit on the current nodes."""
        return sum(self._count_node_slots(node, 1) for node in self.list_eligible_nodes())

    def compute_cpus_per_worker(self, worker_count: int) -> int:
        """Return the largest CPU count, from 1 to `MAX_WORKER_CPUS`, with which `worker_count` workers fit."""
        nodes = self.list_eligible_nodes()
        for cpu_count in range(MAX_WORKER_CPUS, 1, -1):
            if sum(self._count_node_slots(node, cpu_count) for node in nodes) >= worker_count:
                return cpu_count
        return 1

    def get_resource_bundle(self, cpu_count: int = 1) -> dict[str, float]:
        """Return the Ray resources of a worker with `cpu_count` CPUs, limited to those of the pinned node."""
        if self.pinned_node:
            cpu_count = min(cpu_count, self.pinned_node.cpu_count)
        return {"CPU": cpu_count, "GPU": int(self.uses_gpu)}

    def get_label_selector(self) -> dict[str, str]:
        """Return the Ray label selector that restricts a worker to the pinned node, if there is one."""
        return {NODE_ID_LABEL: self.pinned_node.id} if self.pinned_node else {}
