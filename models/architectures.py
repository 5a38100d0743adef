"""Every network, by the architecture name in a model card."""

import pkgutil
from typing import Any

from torch import nn

_CLASS_REFERENCES = {  # imported on use, so that a job loads only what it runs
    "procedural": "sensors.procedural:ProceduralGenerator",
    "ridge": "sensors.ridge_generator:RidgeGenerator",
    "cgan": "cgan.generator:CganGenerator",
    "stylegan2": "stylegan2.generator:StyleGAN2",
    "finger-unet": "enhancement.unet:FingerUNet",
    "recognizer": "recognition.recognizer:Recognizer",
}
_LEGACY_RIDGE_REFERENCE = "legacy.ridge_generator:LegacyRidgeGenerator"


def build_network(arch: str, settings: dict[str, Any]) -> nn.Module:
    is_legacy = arch == "ridge" and "sensors" not in settings  # release 0.2.1 fitted no sensors
    reference = _LEGACY_RIDGE_REFERENCE if is_legacy else _CLASS_REFERENCES[arch]
    return pkgutil.resolve_name(f"{__package__}.{reference}")(**settings)
