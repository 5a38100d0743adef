"""Both readers on two ranks under DDP, Lightning and Accelerate. One process group runs all scenarios."""

import itertools
import multiprocessing
import os

import pytest
import torch
from torch.utils.data import DataLoader

from fpfactory import Dataset, FactoryError, ShardStream, Synthesizer
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.slow

SYNTHESIZER_OPTIONS = {"generators": "procedural", "size": 32, "impressions": 2}
STEP_COUNT = 6  # 21 samples in batches of 2 on 2 ranks
FRAMEWORKS = ["ddp", "lightning", "dispatch", "shard"]
WORKER_OPTIONS = {
    "no workers": {},
    "fork": {"num_workers": 2, "multiprocessing_context": "fork"},
    "forkserver": {"num_workers": 2, "multiprocessing_context": "forkserver", "persistent_workers": True},
}


def decode_keys(batch):
    return [key if isinstance(key, str) else bytes(key.tolist()).rstrip(b"\0").decode() for key in batch["__key__"]]


def read_epoch(loader, limit=None):
    keys = []
    for batch in itertools.islice(loader, limit):
        torch.distributed.all_reduce(torch.ones(1))  # requires equal step counts
        keys += decode_keys(batch)
    return keys


def fit_lightning(loader, epoch_count, limit=None, checkpoint_directory=None, checkpoint_path=None):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment

    epochs = [[] for _ in range(epoch_count)]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            epochs[self.current_epoch] += decode_keys(batch)
            return (self.weight * batch["image"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    callbacks = []
    if checkpoint_directory:
        callbacks.append(ModelCheckpoint(checkpoint_directory, "{step}", every_n_train_steps=2, save_top_k=-1))
        callbacks.append(ModelCheckpoint(checkpoint_directory, "{epoch}", save_top_k=-1))
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[LightningEnvironment()],
        max_epochs=epoch_count,
        limit_train_batches=limit,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), loader, ckpt_path=checkpoint_path)
    return epochs


def prepare_loader(loader, **configuration):
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration)).prepare(loader)


def run_framework(framework, loader, limit):
    if framework == "lightning":
        return fit_lightning(loader, 2, limit)
    if framework != "ddp":
        loader = prepare_loader(loader, **({"dispatch_batches": False} if framework == "shard" else {}))
    assert limit or len(loader) == STEP_COUNT
    return [read_epoch(loader, limit) for _ in range(2)]


def get_error(function):
    with pytest.raises(FactoryError) as error:
        function()
    return str(error.value)


def run_scenarios(data, readers, checkpoint_directory):
    from torchdata.stateful_dataloader import StatefulDataLoader

    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    multiprocessing.set_forkserver_preload(["pytest", "fpfactory.dataset.stream", "fpfactory.generation.synthesizer"])
    results = {}
    for (name, framework, workers), reader in readers.items():
        loader = DataLoader(reader, 2, **WORKER_OPTIONS[workers])
        results[name, framework, workers] = run_framework(framework, loader, 2 if name == "synthesizer" else None)

    def create_loader(loader_class=DataLoader, **options):
        return loader_class(ShardStream(data, batch_size=2, **options), 2)

    for framework in ("dispatch", "shard"):
        loader = prepare_loader(create_loader(start=STEP_COUNT + 2), dispatch_batches=framework == "dispatch")
        results["start", framework] = read_epoch(loader)
    results["errors"] = [
        get_error(lambda: prepare_loader(create_loader(), use_stateful_dataloader=True)),
        get_error(lambda: list(prepare_loader(create_loader(rank=0, world_size=2)))),
    ]
    results["uninterrupted"] = fit_lightning(create_loader(StatefulDataLoader), 3, None, checkpoint_directory)
    for name in ("step=6", "step=8", "epoch=0"):
        path = checkpoint_directory / f"{name}.ckpt"
        results[name] = fit_lightning(create_loader(StatefulDataLoader), 3, checkpoint_path=path)
    results["plain loader"] = fit_lightning(create_loader(), 3, checkpoint_path=checkpoint_directory / "epoch=0.ckpt")
    directory = checkpoint_directory / "workers"
    loaders = [StatefulDataLoader(ShardStream(data, batch_size=2), 2, **WORKER_OPTIONS["forkserver"]) for _ in range(2)]
    results["uninterrupted with workers"] = fit_lightning(loaders[0], 2, None, directory)
    results["epoch=0 with workers"] = fit_lightning(loaders[1], 2, checkpoint_path=directory / "epoch=0.ckpt")
    return results


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    """The readers are constructed before the process group and shared by both ranks, as under `ddp_spawn`."""
    readers = {}
    for framework, workers in itertools.product(FRAMEWORKS, WORKER_OPTIONS):
        readers["stream", framework, workers] = ShardStream(tiny, batch_size=2)
        readers["synthesizer", framework, workers] = Synthesizer(**SYNTHESIZER_OPTIONS)
    return run_on_ranks(2, run_scenarios, tiny, readers, tmp_path_factory.mktemp("checkpoints"))


def test_stream_covers_each_epoch_once(results, tiny):
    expected = {sample.key for sample in Dataset(tiny)}
    for scenario in itertools.product(["stream"], FRAMEWORKS, WORKER_OPTIONS):
        first_rank, second_rank = (result[scenario] for result in results)
        assert first_rank[0] != first_rank[1], scenario
        for first_keys, second_keys in zip(first_rank, second_rank, strict=True):
            assert len(first_keys) == len(second_keys) == 2 * STEP_COUNT, scenario  # 3 samples pad the last step
            assert {*first_keys, *second_keys} == expected, scenario


def test_synthesizer_neither_repeats_nor_skips_a_sample(results):
    expected = [f"{finger:010d}_{impression:02d}" for finger in range(4) for impression in range(2)]
    for scenario in itertools.product(["synthesizer"], FRAMEWORKS, WORKER_OPTIONS):
        first_pass, second_pass = (results[0][scenario][index] + results[1][scenario][index] for index in range(2))
        assert sorted(first_pass) == expected, scenario
        assert len({*first_pass, *second_pass}) == 16, scenario


def test_start_resumes_under_accelerate(results):
    for result, framework in itertools.product(results, ("dispatch", "shard")):
        assert result["start", framework] == result["stream", framework, "no workers"][1][4:]


def test_unsupported_accelerate_configurations_are_refused(results):
    for result in results:
        assert "register_for_checkpointing" in result["errors"][0]
        assert "omit rank and world_size" in result["errors"][1]


def test_lightning_checkpoints_resume_each_rank(results):
    for result in results:
        _, second_epoch, third_epoch = result["uninterrupted"]
        assert result["step=8"] == [[], second_epoch[4:], third_epoch]
        assert result["step=6"] == result["epoch=0"] == result["plain loader"] == [[], second_epoch, third_epoch]
        assert result["epoch=0 with workers"] == [[], result["uninterrupted with workers"][1]]
