"""fpfactory: a distributed factory for synthetic fingerprint datasets.

Its public classes are imported lazily, on first access, so `import fpfactory` loads no dependency.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fpfactory.core.errors import FactoryError
    from fpfactory.dataset.dataset import Dataset
    from fpfactory.dataset.sample import Sample
    from fpfactory.dataset.stream import ShardStream
    from fpfactory.generation.synthesizer import Synthesizer
    from fpfactory.matching.acquisition import FailureToAcquireError
    from fpfactory.matching.backend import Template
    from fpfactory.matching.matcher import Matcher

__version__ = "0.3.0"
__all__ = [
    "Dataset",
    "FactoryError",
    "FailureToAcquireError",
    "Matcher",
    "Sample",
    "ShardStream",
    "Synthesizer",
    "Template",
]

_MODULE_BY_CLASS = {
    "Dataset": "dataset.dataset",
    "FactoryError": "core.errors",
    "FailureToAcquireError": "matching.acquisition",
    "Matcher": "matching.matcher",
    "Sample": "dataset.sample",
    "ShardStream": "dataset.stream",
    "Synthesizer": "generation.synthesizer",
    "Template": "matching.backend",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_CLASS:
        raise AttributeError(f"module 'fpfactory' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fpfactory.{_MODULE_BY_CLASS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
