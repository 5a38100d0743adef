"""TensorBoard scalars and image grids, written with each checkpoint so that they never run ahead of it."""

import tempfile
from pathlib import Path

from tensorboardX import SummaryWriter

from fpfactory.formats import png
from fpfactory.imaging.types import Uint8Image
from fpfactory.storage import Store


class TensorBoardLogger:
    """Buffers metrics, and writes them to logs/ and grids/ in `store`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._scalars: list[tuple[str, float, int]] = []
        self._grids: dict[int, Uint8Image] = {}

    def log_metrics(self, step: int, section: str, metrics: dict[str, float], grid: Uint8Image | None = None) -> None:
        """Buffer each of `metrics` under the tag `section`/name, and an optional image `grid`, for `step`."""
        self._scalars += [(f"{section}/{name}", value, step) for name, value in metrics.items()]
        if grid is not None:
            self._grids[step] = grid

    def flush(self, step: int) -> None:
        """Write the buffer as one event file, named for `step`, and each grid as a PNG file too."""
        with tempfile.TemporaryDirectory() as directory:
            with SummaryWriter(directory) as writer:
                for scalar in self._scalars:
                    writer.add_scalar(*scalar)
                for grid_step, grid in self._grids.items():
                    writer.add_image("grid", grid[None], grid_step)
                    self._store.write(f"grids/{grid_step:09d}.png", png.encode_png(grid, 500))
            event_file = next(Path(directory).iterdir())
            self._store.write(f"logs/events.out.tfevents.{step:09d}", event_file.read_bytes())
        self._scalars = []
        self._grids = {}
