"""The training loop of every model: resuming, steps, snapshots, checkpoints, divergence checks and export."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fpfactory.cluster.train import ReportCallback, skip_report
from fpfactory.core.errors import FactoryError
from fpfactory.models.common import distributed
from fpfactory.registry.catalog import ModelCard
from fpfactory.runtime.progress import ProgressLogger, log
from fpfactory.storage import Store
from fpfactory.training import checkpoints
from fpfactory.training.checkpoints import BestSnapshot
from fpfactory.training.learner import Learner, NamedTensors
from fpfactory.training.model_export import export_trained_model
from fpfactory.training.recipe import TrainRecipe
from fpfactory.training.tensorboard_logger import TensorBoardLogger


def _format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())


def _average_losses(losses: NamedTensors) -> dict[str, float]:
    """Average each loss over the workers."""
    means = distributed.average_across_ranks(torch.stack([loss.detach().float() for loss in losses.values()]))
    return dict(zip(losses, means.tolist(), strict=True))


def _compute_checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    return torch.stack([tensor.double().sum().to(device) for tensor in tensors]).sum()


def _update_best_snapshot(
    learner: Learner, step: int, logger: TensorBoardLogger, best: BestSnapshot | None, best_weights: NamedTensors
) -> tuple[BestSnapshot, NamedTensors]:
    """Evaluate and log the snapshot of `step`. Return it with its weights, unless `best` has a lower error."""
    snapshot = learner.evaluate_snapshot()
    logger.log_metrics(step, "snapshot", snapshot.metrics, snapshot.image_grid)
    if snapshot.metrics:
        log.info(f"Step {step:,}: {_format_metrics(snapshot.metrics)}")
    error = snapshot.selection_error
    if best and best.error is not None and error is not None and not error <= best.error:  # a NaN error loses too
        return best, best_weights
    weights = {name: tensor.cpu().clone() for name, tensor in learner.export_model.state_dict().items()}
    return BestSnapshot(step=step, error=error, metrics=snapshot.metrics), weights


@dataclass(frozen=True)
class TrainingRun:
    """The training of one model. Every worker calls it.

    Attributes:
        store: The output, for the checkpoints, the logs and the model.
        recipe: The training settings.
        card: The model's card, without the weights' hash and the metrics.
        create_learner: Creates the learner on a device.
    """

    store: Store
    recipe: TrainRecipe
    card: ModelCard
    create_learner: Callable[[str], Learner]

    def __call__(self, device: str, report: ReportCallback = skip_report) -> None:
        """Train from the newest intact checkpoint to `recipe.steps`, and export the best snapshot.

        Args:
            device: This worker's torch device.
            report: Receives the metrics and each checkpoint. All workers call it equally often.

        Raises:
            FactoryError: Training diverged, the workers' weights differ, or every checkpoint is corrupt.
        """
        recipe = self.recipe
        is_leader = distributed.get_rank() == 0
        learner = self.create_learner(device)
        start_step, best, best_weights = checkpoints.restore_checkpoint(self.store, learner)
        if start_step and is_leader:
            log.info(f"Resuming {self.store} from step {start_step:,}")
        learner.seek_data_loader(start_step)
        logger = TensorBoardLogger(self.store)
        progress = ProgressLogger(recipe.steps, "steps", start_step)
        losses: dict[str, float] = {}
        for step in range(start_step + 1, recipe.steps + 1):
            losses = _average_losses(learner.step(step - 1))
            self._check_finite(all(map(math.isfinite, losses.values())), step)
            if is_leader:
                logger.log_metrics(step, "loss", losses)
                progress.advance(1, _format_metrics(losses))
                if step % recipe.snapshot_every == 0:
                    best, best_weights = _update_best_snapshot(learner, step, logger, best, best_weights)
            if step % recipe.checkpoint_every == 0 or step == recipe.steps:
                self._check_weights(learner, step)
                if is_leader:
                    logger.flush(step)
                checkpoint_store = checkpoints.save_checkpoint(self.store, learner, step, best, best_weights)
                report({"step": step, **losses, **(best.metrics if best else {})}, checkpoint_store)

        # This snapshot follows the last checkpoint, because a longer run would not take it.
        needs_final_snapshot = recipe.steps % recipe.snapshot_every != 0
        if is_leader:
            if needs_final_snapshot:
                best, best_weights = _update_best_snapshot(learner, recipe.steps, logger, best, best_weights)
                logger.flush(recipe.steps + 1)
            assert best is not None
            export_trained_model(self.store, self.card, recipe.steps, best, best_weights)
        if needs_final_snapshot:
            report({"step": recipe.steps, **losses, **(best.metrics if best else {})}, None)
        distributed.wait_for_all_ranks()

    def _check_finite(self, is_finite: bool, step: int) -> None:
        if is_finite:
            return
        last_step = checkpoints.get_last_checkpoint_step(self.store)
        status = (
            f"The checkpoint of step {last_step} is kept in {self.store}" if last_step else "It had no checkpoint yet"
        )
        raise FactoryError(f"training diverged to NaN at step {step}. {status}. Try a lower learning_rate")

    def _check_weights(self, learner: Learner, step: int) -> None:
        """Raise a FactoryError for weights that are not finite or differ between workers, before they are saved."""
        checksums = [
            _compute_checksum(checkpoints.collect_replicated_state(learner).values(), learner.device),
            _compute_checksum([torch.zeros(()), *learner.get_sharded_state().values()], learner.device),
        ]
        replicated, sharded = distributed.gather_across_ranks(torch.stack(checksums)[None]).T
        self._check_finite(bool((replicated + sharded).isfinite().all()), step)
        if not torch.allclose(replicated, replicated[0], rtol=1e-5):
            raise FactoryError(f"the workers' weights have drifted apart by step {step}: use workers of one kind")
