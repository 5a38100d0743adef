"""Array types of images."""

import numpy as np
from numpy.typing import NDArray

Uint8Image = NDArray[np.uint8]
