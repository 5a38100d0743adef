"""The base class of generators whose finger is a procedural master print."""

import torch
from torch import Tensor

from fpfactory.models.capture.capture_types import (
    CaptureType,
    RenderedPrints,
    compute_full_frame_mask,
    list_capture_masks,
)
from fpfactory.models.capture.conditions import CaptureConditions, create_plain_conditions
from fpfactory.models.capture.degradations import apply_degradations
from fpfactory.models.capture.placement import SensorContact, sample_placement
from fpfactory.models.capture.skin_conditions import apply_skin_conditions, sample_requested_moisture
from fpfactory.models.common.generator import FingerprintGenerator
from fpfactory.models.common.rendering_config import SKIN_CONDITIONS, RenderingConfig
from fpfactory.models.finger.master import MasterPrints, compute_high_resolution_relief, generate_master_prints
from fpfactory.models.finger.skin_detail import build_skin_detail_layers
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters, ImpressionBatch, render_impression
from fpfactory.models.rendering.warping import WarpedMasters, warp_master


def _apply_skin_and_degradations(
    appearance: AppearanceParameters, warped: WarpedMasters, z_app: Tensor, conditions: CaptureConditions
) -> tuple[AppearanceParameters, Tensor]:
    """Return the modified appearance, and the resulting index into SKIN_CONDITIONS of each impression."""
    canvas = warped.canvas
    skin = conditions.skin
    requested_moisture = None
    if canvas.rendering.skin:
        appearance = apply_skin_conditions(appearance, warped.contact, conditions, canvas)
        requested_moisture = sample_requested_moisture(conditions)
    if canvas.rendering.hardship or requested_moisture:
        is_full_frame = compute_full_frame_mask(conditions, canvas)
        appearance, moisture = apply_degradations(appearance, z_app, canvas, requested_moisture, is_full_frame)
        for skin_name, severity in moisture._asdict().items():
            skin = torch.where(severity.flatten() > 0, SKIN_CONDITIONS.index(skin_name), skin)
    return appearance, skin


def _apply_capture_types(
    appearance: AppearanceParameters, conditions: CaptureConditions, canvas: Canvas
) -> tuple[AppearanceParameters, list[tuple[CaptureType, Tensor, Tensor]]]:
    """Return the modified appearance, and (capture type, mask, smear) for each type that postprocesses its images."""
    postprocessing = []
    for capture_type, mask in list_capture_masks(conditions, canvas):
        adjusted, smear = capture_type.adjust_appearance(appearance, conditions.z_control, canvas)
        fields = zip(appearance._fields, adjusted, appearance, strict=True)
        appearance = appearance._replace(
            **{name: torch.where(mask, new, old) for name, new, old in fields if new is not old}  # type: ignore[arg-type]
        )
        if smear is not None:
            postprocessing.append((capture_type, mask, smear))
    return appearance, postprocessing


class MasterPrintGenerator(FingerprintGenerator):
    """A subclass supplies the appearance. The finger, the controls and the ground truth are the same for all.

    Shapes use F for fingers, I for impressions of each, and N = F × I.
    """

    sensor_names: tuple[str, ...] = ("",)

    def compute_appearance(
        self, warped: WarpedMasters, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions
    ) -> AppearanceParameters:
        """Return the appearance of the impressions [F, I], before any control modifies it."""
        raise NotImplementedError

    def select_sensor_indices(self, z_app: Tensor, conditions: CaptureConditions) -> Tensor:
        """Return an index into `sensor_names` for each of N impressions."""
        return torch.zeros_like(conditions.sensor)

    def sample_sensor_contact(
        self, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions, canvas: Canvas
    ) -> SensorContact | None:
        """Return how the impressions [F, I] touch the generator's fitted sensors, or None if it has none."""
        return None

    def generate_identity_state(self, z_id: Tensor) -> MasterPrints:  # type: ignore[override]
        return generate_master_prints(z_id)

    def warp_masters(
        self,
        masters: MasterPrints,
        z_id: Tensor,
        z_app: Tensor,
        conditions: CaptureConditions,
        rendering: RenderingConfig,
    ) -> WarpedMasters:
        """Warp each master print once for each of its `z_app` [F, I, LATENT_DIM]."""
        canvas = Canvas(rendering, z_app.device)
        finger_scale = masters.finger_scale.repeat_interleave(z_app.shape[1]).view(-1, 1, 1)
        with torch.autocast(z_app.device.type, enabled=False):
            contact = self.sample_sensor_contact(z_id, z_app, conditions, canvas)
            placement = sample_placement(
                z_app.flatten(0, 1), conditions.flatten_impressions(), finger_scale, canvas, contact
            )
            weights = contact.detail_weights if contact else None
            layers = masters.relief[:, None] if weights is None else build_skin_detail_layers(masters, z_id)
            if canvas.scale <= 1:
                relief = warp_master(layers, weights, placement.warp, canvas)
            else:
                fine_relief = compute_high_resolution_relief(masters)[:, None]
                relief = warp_master(fine_relief, None, placement.warp, canvas, layer_scale=2)
                if weights is not None:
                    relief += warp_master(layers[:, 1:], weights[:, 1:], placement.warp, canvas)
            return WarpedMasters(canvas, placement, relief, layers, weights)

    def render_pixels(
        self, warped: WarpedMasters, appearance: AppearanceParameters, z_app: Tensor, conditions: CaptureConditions
    ) -> Tensor:
        """Render N impressions on the canvas's raster, from their appearance after the controls."""
        with torch.autocast(z_app.device.type, enabled=False):
            return render_impression(warped.relief, appearance, z_app, warped.canvas)

    def render_impressions(
        self, warped: WarpedMasters, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions
    ) -> ImpressionBatch:
        """Render the impressions [F, I] of `warped`, under their conditions."""
        canvas = warped.canvas
        appearance = self.compute_appearance(warped, z_id, z_app, conditions)
        z_app = z_app.flatten(0, 1)
        conditions = conditions.flatten_impressions()
        with torch.autocast(z_app.device.type, enabled=False):
            appearance, skin = _apply_skin_and_degradations(appearance, warped, z_app, conditions)
            appearance, postprocessing = _apply_capture_types(appearance, conditions, canvas)
        images = self.render_pixels(warped, appearance, z_app, conditions)
        with torch.autocast(z_app.device.type, enabled=False):
            contrast = appearance.compute_ridge_contrast() if canvas.rendering.truth or postprocessing else None
            usability = torch.ones_like(warped.contact) if postprocessing else None
            for capture_type, mask, smear in postprocessing:
                assert contrast is not None and usability is not None
                rows = mask.flatten().nonzero().flatten()
                if len(rows):
                    prints = RenderedPrints(images[rows], contrast[rows], smear[rows], warped.placement.rotation[rows])
                    images[rows], is_usable = capture_type.postprocess_images(
                        prints, conditions.z_control[rows], canvas
                    )
                    usability[rows] = is_usable.float()
                contrast = contrast * (1 - smear * mask)
            return ImpressionBatch(canvas.resample_raster_to_frame(images), skin, warped, contrast, usability)

    def generate_impressions(
        self,
        masters: MasterPrints,
        z_id: Tensor,
        z_app: Tensor,
        conditions: CaptureConditions,
        rendering: RenderingConfig,
    ) -> ImpressionBatch:
        """Apply `warp_masters` and then `render_impressions`."""
        warped = self.warp_masters(masters, z_id, z_app, conditions, rendering)
        return self.render_impressions(warped, z_id, z_app, conditions)

    def forward(self, masters: MasterPrints, z_id: Tensor, z_app: Tensor) -> Tensor:  # type: ignore[override]
        """Render plain prints in the generator's own frame, with hardship 0."""
        rendering = RenderingConfig(self.width, self.height)
        return self.generate_impressions(masters, z_id, z_app, create_plain_conditions(z_app), rendering).images
