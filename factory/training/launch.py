"""Launches training runs: first every check that needs no worker, then Ray Train."""

import functools
from collections.abc import Sequence
from typing import Any

from fpfactory.cluster.resources import Cluster
from fpfactory.cluster.session import connect_cluster
from fpfactory.cluster.train import WorkerGroupSpec, run_worker_group
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.protocol import build_protocol
from fpfactory.evaluation.train_test_overlap import build_validation_lineage, count_overlapping_images
from fpfactory.registry.catalog import MODEL_CARD_KEY, ModelCard, ModelKind, StoredModel, open_model
from fpfactory.registry.lineage import Lineage
from fpfactory.storage.records import RecipeLock, hash_json
from fpfactory.training.checkpoints import get_last_checkpoint_step
from fpfactory.training.loop import TrainingRun


def open_training_data(locations: list[str]) -> list[Dataset]:
    """Open the datasets at `locations`.

    Raises:
        FactoryError: They differ in frame, resolution or enhancer.
    """
    datasets = [Dataset(location) for location in locations]
    reference = datasets[0].manifest
    for dataset in datasets:
        if (dataset.manifest.frame, dataset.manifest.dpi) != (reference.frame, reference.dpi):
            raise FactoryError(
                f"{dataset.store} is {dataset.manifest.frame} at {dataset.manifest.dpi} dpi, but {datasets[0].store} "
                f"is {reference.frame} at {reference.dpi} dpi: train on datasets of one frame size and resolution"
            )
        if dataset.manifest.enhancer_hash != reference.enhancer_hash:
            raise FactoryError(
                f"{dataset.store} and {datasets[0].store} were not enhanced alike: "
                "train on raw datasets, or on ones that `enhance` made with one model"
            )
    return datasets


def open_validation_data(location: str | None, lineage: Lineage) -> tuple[Dataset | None, Lineage]:
    """Open the dataset that selects the snapshot to export.

    Args:
        location: The dataset, or None to train without validation.
        lineage: The lineage of the model to train.

    Returns:
        The dataset or None, and `lineage` with the dataset recorded.

    Raises:
        FactoryError: The dataset supports no verification protocol, or overlaps the training data.
    """
    if location is None:
        return None, lineage
    validation = Dataset(location)
    build_protocol(validation, impostor_pairs=1)
    if overlap_count := count_overlapping_images(validation, lineage).training_count:
        raise FactoryError(
            f"{overlap_count:,} images of {validation.store} are in the training data, or trained a model behind it: "
            "validate on other subjects"
        )
    return validation, Lineage.merge([lineage, build_validation_lineage(validation)])


def check_same_network(network_settings: dict[str, Any], init: StoredModel | None) -> None:
    """Raise a FactoryError if a setting of the model `init` differs from that in `network_settings`."""
    if init is None:
        return
    for name, init_value in init.card.settings.items():
        value = network_settings.get(name)
        if hash_json(value) != hash_json(init_value):
            raise FactoryError(f"the model to start from has {name} {init_value}, but this run has {value}")


def create_draft_model_card(
    kind: ModelKind,
    arch: str,
    network_settings: dict[str, Any],
    resume_settings: dict[str, Any],
    lineage: Lineage,
    **inputs: Any,
) -> ModelCard:
    """Create the card of a model before it is trained.

    Args:
        kind: The kind of model.
        arch: Its architecture.
        network_settings: The network's constructor arguments.
        resume_settings: The recipe values that a resumed run must not change.
        lineage: What the model descends from.
        **inputs: Each is a dataset, a model, a list of them or None. The card records their hashes.

    Returns:
        A card without the weights' hash and the metrics.
    """
    input_hashes = {
        name: [artifact.hash for artifact in value] if isinstance(value, list) else value and value.hash
        for name, value in inputs.items()
    }
    training = {"job": f"train-{kind}", **resume_settings, **input_hashes}
    return ModelCard(
        kind=kind, arch=arch, settings=network_settings, weights_sha256="", training=training, lineage=lineage
    )


def _is_finished(run: TrainingRun) -> bool:
    checkpoint_step = get_last_checkpoint_step(run.store)
    if checkpoint_step > run.recipe.steps:
        raise FactoryError(
            f"{run.store} has already reached step {checkpoint_step:,}: raise --steps, or choose another --out"
        )
    card = ModelCard.load_if_exists(run.store, MODEL_CARD_KEY)
    return card is not None and card.training["steps"] >= run.recipe.steps


def _list_worker_counts(cluster: Cluster, batch_size: int, min_worker_batch_size: int) -> list[int]:
    """List the allowed worker counts: the requested one, or by default on GPUs every divisor of `batch_size`."""
    divisors = [count for count in range(1, batch_size // min_worker_batch_size + 1) if batch_size % count == 0]
    requested_count = cluster.requested_workers or 1
    if requested_count not in divisors:
        raise FactoryError(
            f"a batch of {batch_size} does not divide among {requested_count} workers: "
            "change --batch or the number of workers"
        )
    return divisors if cluster.uses_gpu and not cluster.requested_workers else [requested_count]


def launch_training_runs(
    runs: Sequence[TrainingRun], inputs: Sequence[Dataset | StoredModel], min_worker_batch_size: int = 1
) -> list[StoredModel]:
    """Train each unfinished run, one after another.

    Args:
        runs: The runs. The first one's recipe gives the cluster settings and the batch size.
        inputs: The datasets and models that the workers read.
        min_worker_batch_size: The minimum number of images of a batch on each worker.

    Returns:
        The model of each run.

    Raises:
        FactoryError: An output holds other files or a later step, or the batch does not divide among the workers.
    """
    locks = [RecipeLock.from_recipe(run.card.training) for run in runs]
    for run, lock in zip(runs, locks, strict=True):
        lock.check_store(run.store)
    if unfinished := [(run, lock) for run, lock in zip(runs, locks, strict=True) if not _is_finished(run)]:
        recipe = runs[0].recipe
        input_stores = [
            artifact.store
            for artifact in inputs
            if artifact.store and not (isinstance(artifact, StoredModel) and artifact.is_bundled)
        ]
        with connect_cluster(recipe, [runs[0].store, *input_stores]) as cluster:
            worker_counts = _list_worker_counts(cluster, recipe.batch, min_worker_batch_size)
            for run, lock in unfinished:
                lock.acquire(run.store)
                get_step = functools.partial(get_last_checkpoint_step, run.store)
                run_worker_group(cluster, WorkerGroupSpec(run, run.store, worker_counts, get_step))
    return [open_model(run.store, run.card.kind) for run in runs]
