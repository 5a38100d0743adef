"""`state_dict`, `load_state_dict` and `len` of both readers, with torchdata's StatefulDataLoader."""

import copy
import itertools
import json
import re
import shutil

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from fpfactory import FactoryError, ShardStream, Synthesizer
from fpfactory.dataset.sample import decode_member
from fpfactory.generation.renderer import Renderer
from tests.helpers import REPOSITORY_ROOT, generate_tiny_dataset

SYNTHESIZER_OPTIONS = {"generators": "procedural", "size": 32, "impressions": 3}


def get_keys(items, limit=None):
    return [item["__key__"] for item in itertools.islice(items, limit)]


def create_loader(dataset, worker_count, batch_size=2, **options):
    context = "fork" if worker_count else None
    return StatefulDataLoader(dataset, batch_size, num_workers=worker_count, multiprocessing_context=context, **options)


@pytest.mark.parametrize(("worker_count", "persistent"), [(0, False), (2, False), (2, True)])
def test_stream_resumes_mid_epoch_and_at_the_boundary(tiny, worker_count, persistent):
    def create_stream_loader():
        return create_loader(ShardStream(tiny, batch_size=2), worker_count, persistent_workers=persistent)

    loader = create_stream_loader()
    first_epoch = get_keys(loader)
    second_epoch = []
    states = {}
    for batch in loader:
        second_epoch.append(batch["__key__"])
        states[len(second_epoch)] = copy.deepcopy(loader.state_dict())
    finished_state = copy.deepcopy(loader.state_dict())
    later_epochs = [get_keys(loader), get_keys(loader)]
    assert first_epoch != second_epoch != later_epochs[0] != later_epochs[1]
    cases = [(states[count], [second_epoch[count:], *later_epochs]) for count in (1, 10, 11)]
    for state, expected in [*cases, (finished_state, later_epochs)]:
        resumed = create_stream_loader()
        resumed.load_state_dict(state)
        assert [get_keys(resumed) for _ in expected] == expected


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda data: Synthesizer(**SYNTHESIZER_OPTIONS),
        lambda data: ShardStream(data, batch_size=2, epochs=None, start=3),
        lambda data: ShardStream(data).map(dict).with_epoch(30),
    ],
)
def test_long_passes_resume_repeatedly(tiny, create_dataset, worker_count):
    loader = create_loader(create_dataset(tiny), worker_count)
    expected = get_keys(loader, 15)
    actual = []
    state = {}
    for batch_count in (1, 11, 3):
        resumed = create_loader(create_dataset(tiny), worker_count)
        resumed.load_state_dict(state)
        actual += get_keys(resumed, batch_count)
        state = copy.deepcopy(resumed.state_dict())
    assert actual == expected
    assert get_keys(resumed, 2) == get_keys(loader, 2) != expected[:2]


def test_stream_resumes_without_a_loader_or_decoding_skipped_samples(tiny, monkeypatch):
    reference = ShardStream(tiny)
    epochs = [get_keys(reference) for _ in range(3)]
    stream = ShardStream(tiny)
    get_keys(stream, 17)
    resumed = ShardStream(tiny)
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert resumed.state_dict() == stream.state_dict()
    decoded = []
    monkeypatch.setattr(
        "fpfactory.dataset.sample.decode_member",
        lambda name, content: decoded.append(name) or decode_member(name, content),
    )
    assert get_keys(resumed) == epochs[0][17:]
    assert len(decoded) == 4
    stream.load_state_dict(resumed.state_dict())
    assert get_keys(DataLoader(stream, None, num_workers=1, multiprocessing_context="fork")) == epochs[1]
    resumed.load_state_dict(stream.state_dict())
    assert get_keys(resumed) == epochs[2]


def test_synthesizer_does_not_render_skipped_fingers(monkeypatch):
    synthesizer = Synthesizer(**SYNTHESIZER_OPTIONS)
    rows = iter(synthesizer)
    get_keys(rows, 13)
    resumed = Synthesizer(**SYNTHESIZER_OPTIONS)
    resumed.load_state_dict(synthesizer.state_dict())
    expected = next(rows)
    rendered = []
    render = Renderer.render_fingers
    monkeypatch.setattr(
        Renderer, "render_fingers", lambda self, numbers: rendered.extend(numbers) or render(self, numbers)
    )
    actual = next(iter(resumed))
    assert actual["__key__"] == "0000000004_01"
    assert actual["image"].equal(expected["image"])
    assert min(rendered) == 4


def test_incompatible_states_are_refused(tiny, tmp_path):
    stream = ShardStream(tiny)
    get_keys(stream, 3)
    state = stream.state_dict()
    for name in ("seed", "batch_size", "window", "together", "epochs", "start", "world_size"):
        with pytest.raises(FactoryError, match=f"this loader has {name}=2"):
            ShardStream(tiny, **{name: 2}).load_state_dict(state)
    with pytest.raises(FactoryError, match="data="):
        ShardStream(generate_tiny_dataset(tmp_path / "other", 1, 1)).load_state_dict(state)
    with pytest.raises(FactoryError, match="seed=0"):
        Synthesizer(**SYNTHESIZER_OPTIONS, seed=1).load_state_dict(Synthesizer(**SYNTHESIZER_OPTIONS).state_dict())
    with pytest.raises(FactoryError, match="needs the result of state_dict"):
        stream.load_state_dict({"epoch": 1})
    stream.load_state_dict(state)
    with pytest.raises(FactoryError, match="num_workers=1"):
        get_keys(DataLoader(stream, num_workers=2, multiprocessing_context="fork"))
    with pytest.raises(FactoryError, match="buffer is not saved"):
        iter(stream.shuffle(4))


def test_len_equals_the_number_of_items(tiny):
    stream = ShardStream(tiny, batch_size=2)
    assert len(stream) == 22
    for sized in (
        ShardStream(tiny, batch_size=2, epochs=2, rank=1, world_size=2),
        stream.map(dict).to_tuple("image").batched(4),
        stream.batched(4, partial=False),
        stream.map(dict).with_epoch(30),
        DataLoader(stream, 2),
        DataLoader(stream, 8, num_workers=2, multiprocessing_context="fork"),
    ):
        assert len(sized) == sum(1 for _ in sized)
    for unsized in (ShardStream(tiny, epochs=None), stream.select(bool), stream.map(dict).repeat()):
        assert unsized
        with pytest.raises(TypeError, match="has no len"):
            len(unsized)


def test_documented_resume_example_runs(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny, tmp_path / "out/demo")
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(
        re.search(r"## Resuming.*?```python\n(.*?)```", (REPOSITORY_ROOT / "docs/python.md").read_text(), re.S)[1],
        variables,
    )
    actual = variables["first_batch"]["__key__"] + variables["second_batch"]["__key__"]
    assert actual == get_keys(ShardStream(tiny, batch_size=4), 8)
