"""Write train.npz and test.npz beside this file, from the handwritten digits that scikit-learn ships."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

pixels, digits = load_digits(return_X_y=True)
# Stored a quarter turn anticlockwise, as by a camera held sideways. The train config sets them upright.
images = np.rot90(pixels.reshape(-1, 1, 8, 8) / 16, axes=(2, 3)).astype(np.float32)
is_odd = digits % 2
held_out = np.arange(len(digits)) % 5 == 0

folder = Path(__file__).parent
np.savez(folder / "train.npz", x=images[~held_out], y=is_odd[~held_out], device=np.flatnonzero(~held_out))
np.savez(folder / "test.npz", x=images[held_out], y=is_odd[held_out])
