"""Time large training steps: `python -m benchmarks.speed.steps million-classes|stylegan2 [cuda]`."""

import itertools
import resource
import sys
import tempfile

import torch

from benchmarks.measure import measure_best_seconds
from fpfactory.dataset.dataset import Dataset
from fpfactory.generation.job import generate_dataset
from fpfactory.generation.recipe import GenerateRecipe
from fpfactory.models.recognition.head import CosFaceHead
from fpfactory.models.stylegan2.generator import compute_channel_counts
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME, open_model
from fpfactory.runtime.process import configure_malloc
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.recognizer.learner import RecognizerInputs
from fpfactory.training.recognizer.recipe import RecognizerRecipe
from fpfactory.training.stylegan2.learner import StyleGAN2Learner


def benchmark_million_classes(dataset: Dataset, dataset_directory: str, device: str) -> None:
    recipe = RecognizerRecipe(out="", data=[dataset_directory])
    settings = recipe.resolve_network_settings({})
    learner = RecognizerInputs(recipe, settings, [dataset], None, None)(device)
    learner.head = CosFaceHead(
        10**6, settings["embedding"], recipe.scale, recipe.margin, recipe.sampled_classes, learner.device
    )
    learner.seek_data_loader(0)
    steps = itertools.count()
    seconds = measure_best_seconds(lambda: learner.step(next(steps))["cosface"].item())
    print(f"A step of {recipe.batch} images against a million classes: {seconds:.2f} s")


def benchmark_stylegan2(dataset: Dataset, dataset_directory: str, device: str) -> None:
    recipe = GeneratorRecipe(out="", data=[dataset_directory], arch="stylegan2", batch=4 if device == "cpu" else 16)
    network_settings = {"size": 384, "dpi": 500, "channels": compute_channel_counts(384)}
    recognizer = open_model(FAST_RECOGNIZER_NAME, "recognizer")
    learner = StyleGAN2Learner(GeneratorInputs(recipe, network_settings, [dataset], recognizer), device)
    learner.seek_data_loader(0)
    steps = itertools.count()

    def run_regularization_cycle() -> None:
        """Run `r1_every` steps, which apply each regularizer as often as a training run does."""
        for step in itertools.islice(steps, recipe.r1_every):
            learner.step(step)["adversarial"].item()

    rate = recipe.r1_every * recipe.batch / measure_best_seconds(run_regularization_cycle, 1)
    print(f"Steps of {recipe.batch} images: {rate:.2f} images/s")


def main(benchmark_name: str, device: str = "cpu") -> None:
    run_benchmark = {"million-classes": benchmark_million_classes, "stylegan2": benchmark_stylegan2}[benchmark_name]
    configure_malloc()
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(generate_dataset(GenerateRecipe(out=directory, identities=12, ray=False)), directory, device)
    if device == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Peak memory: {peak_bytes / 1e9:.1f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
