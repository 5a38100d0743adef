import json

import numpy as np
import pytest

from fpfactory.models.common.minutiae import Minutiae


def sample_minutiae(count):
    rng = np.random.default_rng(count)
    return Minutiae(
        ids=rng.permutation(1000)[:count],
        positions=rng.uniform(0, 500, (count, 2)),
        angles=rng.uniform(0, 360, count),
        is_ending=rng.random(count) < 0.5,
    )


@pytest.mark.parametrize("count", [0, 1, 2, 60])
def test_round_trip_through_json_preserves_values_shapes_and_dtypes(count):
    expected = sample_minutiae(count)
    actual = Minutiae.from_records(json.loads(json.dumps(expected.to_records())))
    assert len(actual) == count
    for name, expected_array in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), expected_array, strict=True)


def test_records_map_to_fields_and_a_missing_id_is_the_index():
    minutiae = Minutiae.from_records(
        [
            {"id": 7, "x": 1.5, "y": 2.5, "angle": 30, "type": "ending"},
            {"x": 3, "y": 4, "angle": 270.5, "type": "bifurcation"},
        ]
    )
    assert minutiae.ids.tolist() == [7, 1]
    assert minutiae.positions.tolist() == [[1.5, 2.5], [3, 4]]
    assert minutiae.angles.tolist() == [30, 270.5]
    assert minutiae.is_ending.tolist() == [True, False]


def test_indexing_selects_the_same_rows_of_every_field():
    minutiae = sample_minutiae(20)
    records = minutiae.to_records()
    assert minutiae[3:6].to_records() == records[3:6]
    assert minutiae[np.array([9, 2])].to_records() == [records[9], records[2]]
    assert minutiae[minutiae.is_ending].to_records() == [record for record in records if record["type"] == "ending"]
