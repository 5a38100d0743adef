"""Two jobs whose tasks kill their worker: every eighth task once, and then one task always."""

import functools
import os
import sys

from fpfactory.cluster import data
from fpfactory.cluster.session import connect_cluster
from fpfactory.config.recipes import ComputeConfig

EXIT_ONCE_EXPRESSION = (
    "__import__('os').path.exists({marker!r}) or __import__('os').mkdir({marker!r}) or __import__('os')._exit(1)"
)

if __name__ == "__main__":
    data.MAX_CONSECUTIVE_WORKER_FAILURES = 2
    tasks = [
        f"({EXIT_ONCE_EXPRESSION.format(marker=f'{sys.argv[1]}/{index}')}) and {index}"
        if index % 8 == 0
        else str(index)
        for index in range(24)
    ]
    with connect_cluster(ComputeConfig(workers=1)) as cluster:
        print(*sorted(data.run_tasks(cluster, functools.partial(functools.partial, eval), tasks)), file=sys.__stdout__)
        list(data.run_tasks(cluster, functools.partial(functools.partial, os._exit), [1]))
