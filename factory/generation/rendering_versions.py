"""Which rendering versions this release can generate, and which releases generate the others."""

from collections.abc import Iterable

from fpfactory.core.errors import FactoryError
from fpfactory.generation.generator_cards import is_master_based
from fpfactory.models.common.rendering_config import RENDERING_VERSION
from fpfactory.registry.catalog import StoredModel

# The last release that generates each retired version. Add a row whenever RENDERING_VERSION is incremented.
LAST_RELEASE_BY_VERSION = {
    1: "0.2.1 (commit afbc28b)",
    2: "0.3.0 (commit be49620)",
    3: "0.3.0 (commit be49620)",
}


def check_rendering_version(version: int, generators: Iterable[StoredModel]) -> None:
    """Check that this release can render `version` with `generators`.

    A retired version is accepted if no generator is master-based, since only the master print depends on it.

    Raises:
        FactoryError: if it cannot. The message names the release that can.
    """
    if version > RENDERING_VERSION:
        raise FactoryError(f"rendering version {version} is that of a newer fpfactory: upgrade to generate its prints")
    if version < RENDERING_VERSION and any(map(is_master_based, generators)):
        raise FactoryError(
            f"rendering version {version} is no longer in fpfactory. Its datasets still open; "
            f"to generate, grow or repair one, use release {LAST_RELEASE_BY_VERSION[version]}"
        )
