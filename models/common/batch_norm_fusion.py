"""Folding batch normalization into convolutions, for inference."""

import copy
import itertools

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def fuse_batch_norms[Network: nn.Module](network: Network) -> Network:
    """Return a copy of `network` in which no `nn.Sequential` has a batch normalization after a convolution."""
    network = copy.deepcopy(network).eval()
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (convolution, norm) in enumerate(itertools.pairwise(layers)):
            if type(convolution) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                layers[index] = fuse_conv_bn_eval(convolution, norm)
                layers[index + 1] = nn.Identity()
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
