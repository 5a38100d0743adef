"""A new capture type needs only a module and an entry in CAPTURE_TYPES."""

import sys
import types

import torch

from fpfactory.models.capture import capture_types
from fpfactory.models.capture.capture_types import CaptureType
from fpfactory.models.capture.conditions import create_plain_conditions
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, RenderingConfig
from fpfactory.models.sensors.procedural import ProceduralGenerator

SHIFT_PX = 8


class InvertedCapture(CaptureType):
    def adjust_appearance(self, appearance, z_control, canvas):
        return appearance, torch.zeros(len(z_control), *canvas.grid_shape)

    def postprocess_images(self, prints, z_control, canvas):
        return -prints.images, prints.smear == 0


class ShiftedCapture(CaptureType):
    def compute_geometry(self, plain, z_control, canvas):
        return plain.contact, plain.warp + SHIFT_PX


def render_with_capture_type(capture_type, monkeypatch):
    """Return two plain impressions of a finger, and the same two with `capture_type` assigned to the second."""
    generator = ProceduralGenerator()
    z = sample_standard_normal(create_rng("capture types"), 1, 3, LATENT_DIM)
    z_id = z[:, 0]
    z_app = z[:, 1:]
    masters = generator.generate_identity_state(z_id)
    conditions = create_plain_conditions(z_app)
    plain = generator.generate_impressions(masters, z_id, z_app, conditions, RenderingConfig(96, 96))

    module = types.ModuleType(f"{capture_types.__package__}.custom")
    module.CAPTURE_TYPE = capture_type
    monkeypatch.setitem(sys.modules, module.__name__, module)
    names = (*CAPTURE_TYPES, "custom")
    monkeypatch.setattr(capture_types, "CAPTURE_TYPES", names)
    conditions = conditions._replace(capture_type=torch.tensor([[names.index("plain"), names.index("custom")]]))
    rendering = RenderingConfig(96, 96, kind=tuple(0.5 if name in ("plain", "custom") else 0 for name in names))
    return plain, generator.generate_impressions(masters, z_id, z_app, conditions, rendering)


def test_custom_postprocessing_applies_only_to_impressions_of_its_type(monkeypatch):
    plain, mixed = render_with_capture_type(InvertedCapture(), monkeypatch)
    assert plain.images[1].std() > 0.1
    torch.testing.assert_close(mixed.images[0], plain.images[0])
    torch.testing.assert_close(mixed.images[1], -plain.images[1])


def test_custom_geometry_applies_only_to_impressions_of_its_type(monkeypatch):
    plain, mixed = render_with_capture_type(ShiftedCapture(), monkeypatch)
    torch.testing.assert_close(mixed.images[0], plain.images[0])
    torch.testing.assert_close(
        mixed.warped_masters.placement.warp[1], plain.warped_masters.placement.warp[1] + SHIFT_PX
    )
    assert (mixed.images[1] - plain.images[1]).abs().mean() > 0.05
