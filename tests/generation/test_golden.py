"""Every pixel and ground-truth value of some seeded samples, against values recorded for this rendering version.

If a change alters them on purpose, raise `RENDERING_VERSION` and run `python -m tests.generation.test_golden`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from fpfactory import Matcher, Synthesizer
from fpfactory.models.common.rendering_config import RENDERING_VERSION

GOLDEN_PATH = Path(__file__).with_name(f"golden-{RENDERING_VERSION}.npz")
RIDGE = {"generators": "ridge-w1", "impressions": 1, "size": "160x128"}
PROCEDURAL = RIDGE | {"generators": "procedural"}
CGAN = RIDGE | {"generators": "cgan-w1"}
SKIN_SHARES = {"skin": ["normal", "dry", "wet", "worn"], "impressions": 4, "size": 96}
CASES = {
    "plain": RIDGE | {"size": None, "truth": True},
    "rolled": RIDGE | {"kind": "rolled", "size": "320x288", "dpi": 250, "truth": True},
    "latent": RIDGE | {"kind": "latent", "size": "256x200", "truth": True},
    "latent-surfaces": PROCEDURAL | {"kind": "latent", "impressions": 8, "size": 80},
    "mixed-kinds": PROCEDURAL | {"kind": ["plain", "rolled", "latent"], "impressions": 3, "truth": True},
    "ridge-skins": RIDGE | SKIN_SHARES,
    "procedural-skins": PROCEDURAL | SKIN_SHARES,
    "hardship": PROCEDURAL | {"hardship": 4, "impressions": 6, "dpi": 250},
    "no-hardship": PROCEDURAL | {"hardship": 0, "size": "288x320"},
    "333-dpi": RIDGE | {"dpi": 333, "truth": True},
    "600-dpi": PROCEDURAL | {"dpi": 600, "truth": True},
    "1000-dpi": RIDGE | {"dpi": 1000, "truth": True},
    "rotation": RIDGE | {"rotation": 180, "truth": True},
    "subjects": PROCEDURAL | {"fingers_per_subject": 10},
    "lookalikes": PROCEDURAL | {"lookalikes": 2},
    **{
        pattern: PROCEDURAL | {"pattern": pattern, "dpi": 250, "hardship": 0}
        for pattern in ("arch", "tented-arch", "left-loop", "right-loop", "whorl")
    },
    "ridge-w20": RIDGE | {"generators": "ridge-w20", "impressions": 2},
    "stylegan2-w20": {"generators": "stylegan2-w20", "impressions": 1},
    "cgan-w1": CGAN | {"size": None, "truth": True},
    "cgan-w20": CGAN | SKIN_SHARES | {"generators": "cgan-w20"},
    "cgan-kinds": CGAN | {"kind": ["rolled", "latent"], "impressions": 2, "dpi": 250},
    "cgan-1000-dpi": CGAN | {"dpi": 1000},
    "finger-unet": RIDGE | {"enhance": "finger-unet", "keep_raw": True},
}


def flatten_json(value, path=""):
    """Yield (path, leaf) for each leaf of a JSON value."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_json(child, f"{path}/{key}")
    else:
        yield path, value


def render_case(case):
    """Return each member of the case's samples as an array. JSON members are arrays of one string."""
    arrays = {}
    for sample in Synthesizer(seed=11, **CASES[case]).finger(list(CASES).index(case) * 2 + 1):
        for name, value in {**sample.members, "json": sample.labels}.items():
            arrays[f"{case}/{sample.key}.{name}"] = np.array(json.dumps(value) if isinstance(value, dict) else value)
    return arrays


def compute_recognizer_scores(golden, model="recognizer-fast"):
    images = [
        golden[key] for key in sorted(golden) if key.startswith(("plain/", "no-hardship/")) and key.count(".") == 1
    ]
    first, second = (image for image in images if image.ndim == 2)
    matcher = Matcher(model)
    return np.array([matcher.compare(first, other, dpi=500) for other in (first[20:, 12:], first[:, ::-1], second)])


@pytest.fixture(scope="module")
def golden():
    return dict(np.load(GOLDEN_PATH))


@pytest.mark.parametrize("case", CASES)
def test_samples_equal_the_recorded_values(case, golden):
    """The tolerances allow for the rounding of another CPU."""
    actual_arrays = render_case(case)
    assert sorted(actual_arrays) == sorted(key for key in golden if key.startswith(f"{case}/"))
    for key, actual in actual_arrays.items():
        expected = golden[key]
        if key.endswith("json"):
            actual_leaves = dict(flatten_json(json.loads(actual.item())))
            expected_leaves = dict(flatten_json(json.loads(expected.item())))
            assert actual_leaves == pytest.approx(expected_leaves, abs=0.11), key
            continue
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), key
        difference = np.abs(actual.astype(float) - expected)
        if key.endswith("npy"):
            assert difference.max() < 0.01, key
        elif key.endswith(("mask.png", "orientation.png", "clean.png")):  # a pixel on the mask's edge may flip
            assert np.count_nonzero(difference > 1) <= 5, key
        else:
            assert difference.max() <= 2, key
            assert difference.mean() < 0.05, key


def test_bundled_recognizers_give_the_recorded_scores(golden):
    np.testing.assert_allclose(compute_recognizer_scores(golden), golden["recognizer"], atol=2e-3)
    np.testing.assert_allclose(compute_recognizer_scores(golden, "recognizer"), [0.934, 0.076, 0.049], atol=1e-2)


if __name__ == "__main__":
    recorded = {key: array for case in CASES for key, array in render_case(case).items()}
    np.savez_compressed(GOLDEN_PATH, recognizer=compute_recognizer_scores(recorded), **recorded)
