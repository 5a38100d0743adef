"""The outline of rolled prints, and the independence of capture types."""

import itertools

import numpy as np
import torch

from fpfactory.models.capture.conditions import create_plain_conditions, sample_finger_parameters
from fpfactory.models.capture.placement import sample_placement
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, RenderingConfig
from fpfactory.models.rendering.canvas import Canvas


def create_rendering(*names):
    shares = tuple(float(name in names) for name in CAPTURE_TYPES)
    return RenderingConfig(width=640, height=576, kind=shares if names else None)


def sample_latents(*names, impression_count=6):
    """Return each impression's z_app and z_control as one row, and its capture type."""
    finger = sample_finger_parameters(create_rendering(*names), "space", 5, [3], impression_count)
    return torch.cat([finger.z_app[0], finger.conditions.z_control[0]], dim=1), finger.conditions.capture_type[0]


def test_capture_types_of_one_finger_have_independent_latents():
    latents = [sample_latents(name)[0].flatten() for name in CAPTURE_TYPES]
    for first, second in itertools.combinations(latents, 2):
        assert not (first == second).any()
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.08


def test_an_impression_depends_only_on_its_index_and_its_capture_type():
    assert torch.equal(sample_latents()[0], sample_latents("plain")[0])
    mixed, capture_types = sample_latents(*CAPTURE_TYPES)
    assert torch.equal(sample_latents(*CAPTURE_TYPES, impression_count=2)[0], mixed[:2])
    for index, name in enumerate(CAPTURE_TYPES):
        rows = capture_types == index
        assert rows.sum() == 2
        assert torch.equal(mixed[rows], sample_latents(name)[0][rows])


def test_rolled_outlines_vary_and_their_warp_does_not_fold():
    z_app = sample_standard_normal(create_rng("rolled"), 1, 60, LATENT_DIM)
    conditions = create_plain_conditions(z_app).flatten_impressions()
    conditions = conditions._replace(capture_type=conditions.capture_type + CAPTURE_TYPES.index("rolled"))
    canvas = Canvas(create_rendering("rolled"), z_app.device)
    placement = sample_placement(z_app[0], conditions, torch.ones(60, 1, 1), canvas)
    is_touching = placement.contact > 0
    widths = is_touching.any(1).sum(1) * 4.0
    assert 520 < widths.median() < 600
    assert widths.min() > 380
    assert widths.std() > 28
    assert (is_touching.any(2).sum(1) * 4.0).std() > 18
    assert (placement.warp[:, 0].diff(dim=2) > 4 * 0.4).all()
