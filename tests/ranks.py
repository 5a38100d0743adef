"""Running a function on several ranks of a real torch process group."""

import os
import tempfile
from pathlib import Path

import torch


def _run_rank(rank, world_size, directory, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{directory}/group", rank=rank, world_size=world_size)
    torch.save(function(*arguments), Path(directory, str(rank)))
    torch.distributed.destroy_process_group()


def run_on_ranks(world_size, function, *arguments):
    """Call `function(*arguments)` in `world_size` processes, and return the results in rank order."""
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.start_processes(
            _run_rank, (world_size, directory, function, arguments), world_size, start_method="forkserver"
        )
        return [torch.load(Path(directory, str(rank))) for rank in range(world_size)]
