"""The `cgan` generator. Its ridges come from the master print alone, so its ground truth is exact."""

import torch
from torch import Tensor

from fpfactory.models.capture.conditions import CaptureConditions
from fpfactory.models.cgan.sensor import CganSensor
from fpfactory.models.common.fields import CELL_SIZE_PX
from fpfactory.models.common.image_ops import remap_layers
from fpfactory.models.common.row_groups import Rows, group_rows
from fpfactory.models.finger.skin_detail import SKIN_DETAIL_LAYERS
from fpfactory.models.rendering.impression import AppearanceParameters
from fpfactory.models.rendering.warping import WarpedMasters
from fpfactory.models.sensors.fitted_generator import FittedSensorGenerator

SKIN_NOISE_LAYER = 1 + SKIN_DETAIL_LAYERS.index("beads")


class CganGenerator(FittedSensorGenerator):
    """Renders master prints through the texture network of each fitted sensor."""

    sensor_class = CganSensor

    def render_pixels(
        self, warped: WarpedMasters, appearance: AppearanceParameters, z_app: Tensor, conditions: CaptureConditions
    ) -> Tensor:
        canvas = warped.canvas
        warp = warped.placement.warp
        with torch.autocast(z_app.device.type, enabled=False):
            skin_noise = remap_layers(warped.layers[:, SKIN_NOISE_LAYER, None], None, warp, CELL_SIZE_PX)
            is_fine = canvas.scale > 1
            relief = remap_layers(warped.layers, warped.layer_weights, warp, CELL_SIZE_PX) if is_fine else warped.relief
        sensor_indices = self.select_sensor_indices(z_app, conditions)
        groups: list[tuple[int, Rows]]
        if z_app.is_cuda:
            groups = list(group_rows(sensor_indices, len(self.sensors)).items())
        else:  # one image fits the cache, and its rounding does not depend on the rest of the batch
            groups = [(index, slice(row, row + 1)) for row, index in enumerate(sensor_indices.tolist())]
        images = torch.empty_like(warped.relief)
        for sensor_index, rows in groups:
            sensor = self.sensors[sensor_index]
            image = sensor.render_texture(
                relief[rows],
                skin_noise[rows],
                appearance.select_rows(rows),
                z_app[rows],
                canvas,
                warped.relief[rows] if is_fine else None,
            )
            images[rows] = sensor.apply_saturation(image)
        return images
