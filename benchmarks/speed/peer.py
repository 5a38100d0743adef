"""Print the images per second of another implementation: `python -I benchmarks/speed/peer.py NAME CHECKOUT DEVICE`.

It runs in an isolated process, because the authors' code also has a `models` package. Only the network is timed, with
random weights, which favours the peer.
"""

import importlib
import sys
import time
from collections.abc import Callable

import torch

_IMPRESSION_COUNT = 11
_MIN_TOTAL_SECONDS = 8


def load_fpgan_control(checkout: str, device: str) -> tuple[Callable[[], torch.Tensor], float]:
    """Load amazon-science/fpgan-control as its script calls it, with one finger's impressions in a batch.

    Returns:
        A function that generates a batch, and the image count of that batch.
    """
    sys.path.insert(0, f"{checkout}/src")
    groups = {
        "id": {"place_in_mini_batch": [0, 8], "place_in_latent": [0, 256]},
        "pose": {"place_in_mini_batch": [8, 16], "place_in_latent": [256, 512]},
    }
    layout = importlib.import_module("utils.mini_batch_multi_split_utils").MiniBatchUtils(16, groups, total_batch=16)
    settings = {"out_channels": 1, "split_fc": True, "conv_transpose": True, "fc_config": layout.get_fc_config()}
    network = importlib.import_module("models.gan_model").Generator(384, 512, 8, channel_multiplier=2, **settings)
    network.to(device).eval()

    def generate_finger() -> torch.Tensor:
        noise_maps = [noise.repeat(_IMPRESSION_COUNT, 1, 1, 1) for noise in network.make_noise(1)]
        return network([torch.randn(_IMPRESSION_COUNT, 512, device=device)], noise=noise_maps)[0]

    return generate_finger, _IMPRESSION_COUNT


def load_nvidia_stylegan2(checkout: str, device: str) -> tuple[Callable[[], torch.Tensor], float]:
    """Load NVlabs/stylegan2-ada-pytorch at 512 px, since it does not support 384 px.

    Returns:
        A function that generates one image, and the number of 384 px images with the same area.
    """
    sys.path.insert(0, checkout)
    network = importlib.import_module("training.networks").Generator(512, 0, 512, 512, 1).to(device).eval()
    return lambda: network(torch.randn(1, 512, device=device), None, noise_mode="const"), (512 / 384) ** 2


def main(name: str, checkout: str, device: str) -> None:
    load_peer = {"authors": load_fpgan_control, "nvidia": load_nvidia_stylegan2}[name]
    generate_batch, image_count = load_peer(checkout, device)
    durations: list[float] = []
    with torch.no_grad():
        while len(durations) < 2 or sum(durations) < _MIN_TOTAL_SECONDS:
            start_time = time.perf_counter()
            generate_batch().cpu()
            durations.append(time.perf_counter() - start_time)
    print(image_count / min(durations))


if __name__ == "__main__":
    main(*sys.argv[1:])
