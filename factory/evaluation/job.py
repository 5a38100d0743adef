"""The `evaluate` command."""

import hashlib
from typing import NamedTuple

import numpy as np

from fpfactory.core.errors import FactoryError, MissingFileError
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.finger_overlap import report_finger_overlap
from fpfactory.evaluation.protocol import EvaluationProtocol, build_protocol
from fpfactory.evaluation.recipe import EvaluateRecipe
from fpfactory.evaluation.report import EvaluationReport, build_evaluation_report
from fpfactory.evaluation.score_files import is_score_file, read_scores
from fpfactory.evaluation.scoring import score_protocol
from fpfactory.evaluation.train_test_overlap import count_overlapping_images
from fpfactory.matching.backend import LOCAL_FEATURE_IMPOSTOR_PAIR_COUNT, is_recognizer_model, open_matcher_backend
from fpfactory.matching.preprocessing import check_backend_compatibility, check_enhancer_compatibility
from fpfactory.registry.catalog import StoredModel, open_model
from fpfactory.runtime.process import prepare_local_device
from fpfactory.storage import Store, open_output_store
from fpfactory.storage.outputs import OutputFiles

_DET_PLOT = "det.png"
_SCORE_PLOT = "scores.png"


def _check_image_overlap(model: StoredModel, dataset: Dataset) -> list[str]:
    """Raise `FactoryError` if `model` trained on images of `dataset`. Return a note if it validated on some."""
    overlap = count_overlapping_images(dataset, model.card.lineage)
    if overlap.training_count:
        seed_hint = ", from another --seed" if dataset.manifest.fingers else ""
        raise FactoryError(
            f"{model.name}, or a generator behind its data, trained on {overlap.training_count:,} images of "
            f"{dataset.store}: evaluate on other subjects{seed_hint}"
        )
    if not overlap.validation_count:
        return []
    return [f"{overlap.validation_count:,} of these images picked the model's checkpoint, so the figures flatter it."]


class _ScoredProtocol(NamedTuple):
    protocol: EvaluationProtocol
    scores: np.ndarray  # one for each pair of the protocol
    matcher_hash: str
    notes: list[str]


def _load_score_file(recipe: EvaluateRecipe, dataset: Dataset) -> _ScoredProtocol:
    protocol = build_protocol(dataset, recipe.impostor_pairs or LOCAL_FEATURE_IMPOSTOR_PAIR_COUNT)
    scores = read_scores(recipe.model, protocol)
    return _ScoredProtocol(protocol, scores, hashlib.sha256(scores).hexdigest(), [])


def _score_with_matcher(recipe: EvaluateRecipe, dataset: Dataset) -> _ScoredProtocol:
    notes = []
    device = "cpu"
    model = open_model(recipe.model, "recognizer") if is_recognizer_model(recipe.model) else None
    if model:
        check_enhancer_compatibility(model.card.training.get("enhancer"), dataset)
        notes += _check_image_overlap(model, dataset)
        device = prepare_local_device()
    backend = open_matcher_backend(recipe.model, device)
    check_backend_compatibility(backend, dataset)
    protocol = build_protocol(dataset, recipe.impostor_pairs or backend.default_impostor_pair_count)
    result = score_protocol(backend, dataset, dataset.manifest, protocol)
    notes += result.notes
    if model:
        notes += report_finger_overlap(model, dataset, device)
    return _ScoredProtocol(protocol, result.scores, backend.hash, notes)


def _has_report(store: Store) -> bool:
    try:
        store.read(EvaluationReport.KEY)
    except MissingFileError:
        return False
    return True


def run_evaluation(recipe: EvaluateRecipe) -> EvaluationReport:
    """Evaluate a matcher or a score file, and store the report and its plots if `recipe.out` is set.

    Args:
        recipe: the matcher, the dataset and the output location.

    Returns:
        The report.

    Raises:
        FactoryError: an input is invalid, the model trained on images of the dataset, or the output location holds
            conflicting files.
    """
    dataset = Dataset(recipe.dataset)
    store = open_output_store(recipe.out) if recipe.out else None
    if store:
        # Beside a report, files without checksums may equal the new ones, which only the write can determine.
        OutputFiles(store, owns_unrecorded=_has_report(store)).check(_DET_PLOT, _SCORE_PLOT, EvaluationReport.KEY)
    get_scores = _load_score_file if is_score_file(recipe.model) else _score_with_matcher
    protocol, scores, matcher_hash, notes = get_scores(recipe, dataset)
    report = build_evaluation_report(scores, protocol, matcher_hash, dataset.hash, notes)
    if store:
        from fpfactory.evaluation import plots

        contents = {
            _DET_PLOT: plots.plot_det_curve(scores, protocol.genuine_mask),
            _SCORE_PLOT: plots.plot_score_histograms(scores, protocol.genuine_mask),
            EvaluationReport.KEY: report.model_dump_json(indent=1).encode(),
        }
        OutputFiles(store).write(contents)
    return report
