"""Migrates the checkpoints of earlier releases."""

from torch import Tensor

_RENAMED_PREFIXES = {  # of tensor names: up to release 0.2.1, and now
    "variant.generator.": "generator.",
    "variant.critic.": "discriminator.",
    "variant.usual_length": "path_length.mean",
    "critic_adam.": "discriminator_adam.",
}


def _migrate_name(name: str) -> str:
    for old_prefix, new_prefix in _RENAMED_PREFIXES.items():
        if name.startswith(old_prefix):
            return new_prefix + name.removeprefix(old_prefix)
    return name


def migrate_checkpoint_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of `state` under their current names."""
    return {_migrate_name(name): tensor for name, tensor in state.items()}
