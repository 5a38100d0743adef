import dataclasses
import itertools
import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fpfactory
from fpfactory import Dataset, FactoryError, ShardStream, Synthesizer
from fpfactory.models.common.image_ops import quantize_images
from fpfactory.models.common.minutiae import Minutiae
from fpfactory.models.common.random_streams import sample_finger_latents
from fpfactory.registry.catalog import open_model
from tests.helpers import REPOSITORY_ROOT, run_cli
from tests.ranks import run_on_ranks

SMALL_SETTINGS = {"generators": "procedural", "size": 32, "impressions": 2}


@pytest.fixture(scope="module")
def stored_dataset(tmp_path_factory):
    dataset = tmp_path_factory.mktemp("stored_dataset")
    run_cli(
        "generate", "--identities", 2, "--impressions", 2, "--seed", 7, "--truth", "--size", "200x136", "--out", dataset
    )
    return dataset


def test_it_renders_the_samples_that_generate_stores(stored_dataset):
    samples = Synthesizer(seed=7, truth=True, impressions=2, size=(200, 136)).finger(1)
    for actual, expected in zip(samples, Dataset(stored_dataset).finger(1), strict=True):
        assert actual.encode_members(500) == expected
        assert (actual.image.dtype, actual.image.shape) == (np.uint8, (136, 200))
        np.testing.assert_equal(actual.members, expected.members)


def test_a_stream_gives_truth_that_is_ready_to_batch(stored_dataset):
    (batch,) = DataLoader(ShardStream(stored_dataset, truth=True, labels=["pattern"]), 4)
    shapes = {name: tuple(batch[name].shape[1:]) for name in ("image", "mask", "orientation", "clean", "warp", "pose")}
    assert list(shapes.values()) == [(1, 136, 200)] * 4 + [(17, 25, 2), (3,)]
    samples = {sample.key: sample for sample in Dataset(stored_dataset)}
    for row, key in enumerate(batch["__key__"]):
        minutiae = Minutiae.from_records(samples[key].members["truth.json"]["minutiae"])
        assert batch["pattern"][row] == samples[key].labels["pattern"]
        assert batch["minutiae_count"][row] == len(minutiae) == (batch["minutiae"][row, :, 0] >= 0).sum() > 0
        assert batch["minutiae"][row, 0, :4].tolist() == pytest.approx(
            [minutiae.ids[0], *minutiae.positions[0], minutiae.angles[0]]
        )
        assert np.array_equal(batch["mask"][row, 0], samples[key].members["mask.png"])


def test_a_stream_of_a_dataset_without_truth_is_rejected(tiny):
    with pytest.raises(FactoryError, match="generate it with --truth"):
        ShardStream(tiny, truth=True)


def read_labels(loader, count):
    return [int(row["label"]) for row in itertools.islice(loader, count)]


def read_rank_identities():
    synthesizer = pickle.loads(pickle.dumps(Synthesizer(**SMALL_SETTINGS)))
    torch.distributed.barrier()
    loader = DataLoader(synthesizer, None, num_workers=1 + torch.distributed.get_rank(), multiprocessing_context="fork")
    return read_labels(loader, 8) + read_labels(loader, 4)


def test_workers_ranks_and_passes_never_share_a_finger():
    identities = list(itertools.chain(*run_on_ranks(2, read_rank_identities)))
    assert sorted(identities) == sorted([*set(identities)] * 2)
    assert {0, 1, 2, 3} < set(identities)


def test_a_network_renders_the_current_rendering_however_it_is_loaded():
    network = open_model("ridge-w1", "generator").load_network()
    z_id, z_app = (z[None] for z in sample_finger_latents("master-4", 0, 5, 1))
    synthesizer = Synthesizer(generators="ridge-w1", hardship=0, impressions=1)
    assert np.array_equal(
        quantize_images(network(network.generate_identity_state(z_id), z_id, z_app))[0], synthesizer.finger(5)[0].image
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        synthesizer.plan.rendering.hardship = 1


def test_errors_name_their_cause():
    with pytest.raises(FactoryError, match="did you mean 'truth'"):
        Synthesizer(truht=True)
    with pytest.raises(FactoryError, match="no finger -1"):
        Synthesizer(**SMALL_SETTINGS).finger(-1)
    with pytest.raises(AttributeError):
        _ = fpfactory.Nothing


def test_the_readmes_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY_ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert capsys.readouterr().out.count("(384, 384)") == 11
