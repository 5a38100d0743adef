import pytest
import torch
from torch.nn import functional as F

from fpfactory.models.common import distributed
from fpfactory.models.common.muon import Muon
from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.models.recognition.head import CosFaceHead, compute_pairwise_loss
from fpfactory.models.recognition.recognizer import Recognizer
from tests.ranks import run_on_ranks

CLASS_COUNT = 11
CPU = torch.device("cpu")
EMBEDDINGS = F.normalize(sample_standard_normal(create_rng("embeddings"), 6, 8))
LABELS = torch.tensor([0, 4, 4, 5, 10, 7])


def run_sharded_head_steps():
    """Return this rank's results for a head that uses every class, and for one that samples classes."""
    local_rows = distributed.get_rank_slice(6)
    first_class = distributed.get_rank_slice(CLASS_COUNT).start
    results = []
    for sampled_class_count in (CLASS_COUNT + 1, 2):
        head = CosFaceHead(CLASS_COUNT, 8, 16, 0.3, sampled_class_count, CPU)
        result = head.step(EMBEDDINGS[local_rows], LABELS[local_rows], create_rng(distributed.get_rank()))
        results.append(result._asdict() | {"classes": result.centre_indices + first_class})
    return results


@pytest.mark.parametrize("world_size", [1, 2])
def test_sharded_head_gradients_match_autograd(world_size):
    results_by_rank = run_on_ranks(world_size, run_sharded_head_steps) if world_size > 1 else [run_sharded_head_steps()]
    for is_sampled, results in zip((False, True), zip(*results_by_rank, strict=True), strict=True):
        classes = torch.cat([result["classes"] for result in results])
        assert (len(classes) < CLASS_COUNT) == is_sampled
        embeddings = EMBEDDINGS.clone().requires_grad_()
        centres = CosFaceHead(CLASS_COUNT, 8, 16, 0.3, CLASS_COUNT, CPU).class_centres[classes].requires_grad_()
        targets = torch.tensor([classes.tolist().index(label) for label in LABELS])
        cosines = embeddings @ F.normalize(centres).T
        loss = F.cross_entropy(16 * (cosines - 0.3 * F.one_hot(targets, len(classes))), targets)
        loss.backward()
        torch.testing.assert_close(results[-1]["loss"], loss.detach())
        torch.testing.assert_close(torch.cat([result["embedding_gradient"] for result in results]), embeddings.grad)
        torch.testing.assert_close(torch.cat([result["centre_gradient"] for result in results]), centres.grad)


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv2_050", "mobilenetv3_small_050", "efficientnet_b0"])
def test_removing_the_first_subsampling_doubles_the_feature_maps(backbone):
    for first_subsampling, expected_side in ((True, 2), (False, 4)):
        recognizer = Recognizer(backbone, 1, 16, first_subsampling).eval()
        assert recognizer.backbone.forward_features(torch.zeros(1, 1, 64, 64)).shape[-1] == expected_side
        assert recognizer(torch.zeros(2, 64, 64, dtype=torch.uint8)).shape == (2, 16)


def test_muon_matches_torch_muon():
    initial = sample_standard_normal(create_rng("w"), 12, 20)
    actual = torch.nn.Parameter(initial.clone())
    expected = torch.nn.Parameter(initial.clone())
    optimizers = [
        Muon([actual], lr=0.1, weight_decay=0.1),
        torch.optim.Muon([expected], lr=0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for gradient in sample_standard_normal(create_rng("g"), 3, 12, 20):
        actual.grad = gradient.clone()
        expected.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * (expected - initial).norm()  # torch iterates in bfloat16


def test_pairwise_loss_is_a_cross_entropy_against_the_impostors():
    scores = 16 * EMBEDDINGS @ EMBEDDINGS.T  # rows 1 and 2 are the only genuine pair
    logits = torch.stack([scores[1, [2, 0, 3, 4, 5]], scores[2, [1, 0, 3, 4, 5]]])
    expected = F.cross_entropy(logits, torch.tensor([0, 0]))
    torch.testing.assert_close(compute_pairwise_loss(EMBEDDINGS, LABELS, 16), expected)
    assert compute_pairwise_loss(EMBEDDINGS, torch.arange(6), 16) == 0
