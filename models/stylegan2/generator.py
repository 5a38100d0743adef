"""The `stylegan2` generator: StyleGAN2 with a mapping network for each latent group, as in FPGAN-Control."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.common.generator import FingerprintGenerator
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.stylegan2.blur import blur_feature_maps, fuse_blur_into_kernel, should_fold_blur, upsample_image
from fpfactory.models.stylegan2.layers import ACTIVATION_GAIN, MappingNetwork, ModulatedConv2d, ModulatedProjection

LatentGroups = Sequence[tuple[str, int]]  # the segments of w, in order: "id" or "app", and the segment's length
PAIRED_LATENT_GROUPS: LatentGroups = (("id", LATENT_DIM), ("app", LATENT_DIM))
# Without z_app, all impressions of a finger are the same image.
SINGLE_LATENT_GROUPS: LatentGroups = (("id", 2 * LATENT_DIM),)


def list_level_resolutions(size: int) -> list[int]:
    """List the resolutions from the learned constant's, 3 or 4, doubling up to `size`.

    Returns:
        An empty list if `size` is neither 2ⁿ nor 3·2ⁿ.
    """
    for base_resolution in (3, 4):
        resolutions = [base_resolution << level for level in range(8)]
        if size in resolutions:
            return resolutions[: resolutions.index(size) + 1]
    return []


def compute_channel_counts(size: int, multiplier: float = 2, max_channels: int = 512) -> list[int]:
    """Return each level's channel count. For `size` 384 and `multiplier` 2: 512 five times, then 256, 128 and 64."""
    widths = [512] * 4 + [round(width * multiplier) for width in (256, 128, 64, 32)]
    return [max(1, min(width, max_channels)) for width in widths[: len(list_level_resolutions(size))]]


class _SynthesisLayer(ModulatedConv2d):
    """A modulated 3 × 3 convolution, followed by a bias, noise and leaky ReLU."""

    def __init__(self, in_channels: int, out_channels: int, style_dim: int, is_upsampling: bool) -> None:
        super().__init__(in_channels, out_channels, 3, style_dim, is_upsampling)
        self.noise = nn.Parameter(torch.zeros(1))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def _apply_convolution(self, x: Tensor, kernel: Tensor) -> Tensor:
        if not self.is_upsampling:
            return F.conv2d(x, kernel, padding=1)
        if should_fold_blur(x):
            blurred_kernel = self.get_or_compute_cached("blurred", lambda: fuse_blur_into_kernel(kernel))
            return F.conv_transpose2d(x, blurred_kernel, stride=2, padding=2)
        return blur_feature_maps(F.conv_transpose2d(x, kernel, stride=2), 1)

    def forward(self, x: Tensor, w: Tensor, noise: Tensor) -> Tensor:
        """Apply the layer. With autograd disabled, this modifies `x` in place.

        Leaky ReLU commutes with positive gains, so every gain is applied to a small tensor before it.
        """
        kernel, style, demodulation = self.compute_modulation(w)
        multiply = torch.mul if torch.is_grad_enabled() else Tensor.mul_
        gain = 4 * ACTIVATION_GAIN if self.is_upsampling else ACTIVATION_GAIN
        x = multiply(x, style.to(x.dtype))
        x = multiply(self._apply_convolution(x, kernel), (demodulation * gain).to(x.dtype))
        x.add_((self.bias * ACTIVATION_GAIN).to(x.dtype)[:, None, None])
        x.add_((noise * (self.noise * ACTIVATION_GAIN)).to(x.dtype))
        return F.leaky_relu(x, 0.2, inplace=True)


def _derive_normals(z: Tensor, length: int, stream_name: str) -> Tensor:
    """Return standard normal values [N, length], each row of which is seeded by that row of `z`.

    A GPU's RNG would give other fingers than a CPU's, so they are sampled on the host, by several threads for a GPU.
    """

    def sample_row(latent: np.ndarray) -> Tensor:
        return sample_standard_normal(create_rng(stream_name, latent.tobytes().hex()), length)

    with ThreadPoolExecutor(8 if z.is_cuda else 1) as executor:
        return torch.stack(list(executor.map(sample_row, z.cpu().numpy()))).to(z.device)


class StyleGAN2(FingerprintGenerator):
    """A StyleGAN2 generator, in which an identity consists of z_id and all the noise maps.

    Shapes use F for fingers and I for impressions of each.

    Args:
        size: The side of the images, which is 2ⁿ or 3·2ⁿ pixels.
        dpi: The resolution of the images.
        channels: The channel count for each of `list_level_resolutions(size)`.
        groups: The segments of w. Each has a mapping network.
        mapping_depth: The layer count of each mapping network.
    """

    def __init__(
        self,
        size: int,
        dpi: int,
        channels: Sequence[int],
        groups: LatentGroups = PAIRED_LATENT_GROUPS,
        mapping_depth: int = 8,
    ) -> None:
        super().__init__(size, dpi)
        resolutions = list_level_resolutions(size)
        style_dim = sum(length for _, length in groups)
        self.latent_groups = groups
        self.cpu_batch_size = max(1, (1 << 20) // (channels[-1] * size**2))
        activation_sizes = [width * side**2 for width, side in zip(channels, resolutions, strict=True)]
        self.memory_bytes_per_image += 12 * max(activation_sizes)
        self.noise_resolutions = [side for side in resolutions for _ in range(2)][1:]
        self.noise_length = sum(side**2 for side in self.noise_resolutions)
        self.mappings = nn.ModuleList(MappingNetwork(length, length, mapping_depth, rate=0.01) for _, length in groups)
        self.start = nn.Parameter(torch.randn(1, channels[0], resolutions[0], resolutions[0]))
        self.layers = nn.ModuleList([_SynthesisLayer(channels[0], channels[0], style_dim, is_upsampling=False)])
        for in_channels, out_channels in itertools.pairwise(channels):
            self.layers.append(_SynthesisLayer(in_channels, out_channels, style_dim, is_upsampling=True))
            self.layers.append(_SynthesisLayer(out_channels, out_channels, style_dim, is_upsampling=False))
        self.outputs = nn.ModuleList(ModulatedProjection(width, 1, style_dim) for width in channels)

    def generate_identity_state(self, z_id: Tensor) -> Tensor:
        """Return all noise maps of each finger, concatenated as [F, noise_length]."""
        return _derive_normals(z_id, self.noise_length, "noise")

    def compute_styles(self, z_id: Tensor, z_app: Tensor) -> Tensor:
        """Map the latents to w.

        Args:
            z_id: [F, LATENT_DIM].
            z_app: [F, I, LATENT_DIM].

        Returns:
            w for each layer, [F × I, layer count + 1, length of w].
        """
        latents = {"id": z_id.repeat_interleave(z_app.shape[1], dim=0), "app": z_app.flatten(0, 1)}
        for group_name, z in latents.items():
            missing_length = sum(length for name, length in self.latent_groups if name == group_name) - z.shape[1]
            if missing_length > 0:
                latents[group_name] = torch.cat([z, _derive_normals(z, missing_length, "latent")], dim=1)
        segments = []
        with torch.autocast(z_id.device.type, enabled=False):
            for (group_name, length), mapping in zip(self.latent_groups, self.mappings, strict=True):
                segments.append(mapping(latents[group_name][:, :length]))
                latents[group_name] = latents[group_name][:, length:]
        return torch.cat(segments, dim=1)[:, None].expand(-1, len(self.layers) + 1, -1)

    def split_noise_maps(self, identity_state: Tensor) -> list[Tensor]:
        """Split `identity_state` into each layer's noise maps, [F, 1, side, side]."""
        flat_maps = identity_state.split([side**2 for side in self.noise_resolutions], dim=1)
        return [
            flat_map.unflatten(1, (1, side, side))
            for flat_map, side in zip(flat_maps, self.noise_resolutions, strict=True)
        ]

    def iter_layer_features(self, styles: Tensor, identity_state: Tensor) -> Iterator[Tensor]:
        """Yield each layer's output. With autograd disabled, the next layer overwrites it."""
        impression_count = len(styles) // len(identity_state)
        x = self.start.expand(len(styles), -1, -1, -1).clone(memory_format=torch.channels_last)
        for layer, w, noise in zip(self.layers, styles.unbind(1), self.split_noise_maps(identity_state), strict=False):
            x = layer(x, w, noise.repeat_interleave(impression_count, dim=0))
            yield x

    def synthesize_images(self, styles: Tensor, identity_state: Tensor) -> Tensor:
        """Run the synthesis network.

        Args:
            styles: The result of `compute_styles`.
            identity_state: The result of `generate_identity_state`.

        Returns:
            Images [F × I, size, size].
        """
        image = None
        level_features = itertools.islice(self.iter_layer_features(styles, identity_state), 0, None, 2)
        for projection, w in zip(self.outputs, styles[:, 1::2].unbind(1), strict=True):
            detail = projection(next(level_features), w)
            image = detail if image is None else detail + upsample_image(image)
        assert image is not None
        return image[:, 0]

    def forward(self, identity_state: Tensor, z_id: Tensor, z_app: Tensor) -> Tensor:
        return self.synthesize_images(self.compute_styles(z_id, z_app), identity_state)
