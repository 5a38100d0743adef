"""Two programs that train on a cluster: one under Tune, and one whose group grows."""

import json
import sys
import time

import ray

from fpfactory.cluster.resources import Cluster
from fpfactory.cluster.train import WorkerGroupSpec, run_worker_group
from fpfactory.storage import open_store


def run_tune_trial(data, out, results_directory):
    import ray.tune

    def run_trial(config):
        from fpfactory.training.recognizer.job import train_recognizer
        from fpfactory.training.recognizer.recipe import RecognizerRecipe

        train_recognizer(RecognizerRecipe(data=data, out=out, steps=2, checkpoint_every=1, batch=4, **config))

    run_config = ray.tune.RunConfig(storage_path=results_directory, verbose=0)
    (result,) = ray.tune.Tuner(run_trial, param_space={"loaders": 1}, run_config=run_config).fit()
    assert not result.error, result.error
    print(json.dumps(result.metrics_dataframe[["step", "cosface", "checkpoint_path"]].head(2).to_dict("list")))


def run_elastic_group(out):
    store = open_store(out)

    def report_until_resized(device, report):
        import ray.train

        world_size = ray.train.get_context().get_world_size()
        store.write(f"sizes/{world_size}", b"")
        while world_size == 1:
            report({}, store.get_substore("checkpoints/1"))
            time.sleep(1)

    ray.init()
    run_worker_group(
        Cluster(uses_ray=True, uses_gpu=False, requested_workers=None),
        WorkerGroupSpec(report_until_resized, store, [1, 3], get_checkpoint_step=time.monotonic_ns),
    )


if __name__ == "__main__":
    {"tune": run_tune_trial, "grow": run_elastic_group}[sys.argv[1]](*sys.argv[2:])
