"""Helpers that run the product as a user does and read its output."""

import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil
import pytest
import yaml
from PIL import Image

from fpfactory.cli import main
from fpfactory.evaluation import job as evaluation
from fpfactory.evaluation.recipe import EvaluateRecipe
from fpfactory.registry.catalog import open_model, save_model
from fpfactory.storage import open_store

REPOSITORY_ROOT = Path(__file__).parent.parent
BIN_DIRECTORY = Path(sys.executable).parent
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
TINY_GENERATOR_FLAGS = ["--generator", "procedural", "--size", "64"]


def require_shared_path(path):
    if not (SHARED_DIRECTORY / path).exists():
        pytest.skip(f"../shared/{path} does not exist")
    return SHARED_DIRECTORY / path


def run_cli(*arguments):
    """Run a command in this process."""
    main([str(argument) for argument in arguments])


def get_cli_error(*arguments):
    """Run a command that must fail, and return its one-line error message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert exit_info.value.code.startswith("error: ")
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


def generate_tiny_dataset(out, identities, impressions, *flags):
    """Generate a dataset of 64 px procedural prints without Ray, and return `out`."""
    run_cli(
        "generate",
        *TINY_GENERATOR_FLAGS,
        "--no-ray",
        "--out",
        out,
        "--identities",
        identities,
        "--impressions",
        impressions,
        *flags,
    )
    return out


def save_finger_images(directory, fingers):
    """Save the images `fingers`[finger][impression] as PNG files, in one subdirectory per finger."""
    for finger_index, finger in enumerate(fingers):
        (directory / f"person-{finger_index:03d}").mkdir(parents=True)
        for impression_index, pixels in enumerate(finger):
            Image.fromarray(pixels).save(directory / f"person-{finger_index:03d}/scan{impression_index}.png")
    return directory


def ingest_fingers(out, fingers):
    run_cli("ingest", save_finger_images(out.with_name("scans"), fingers), "--dpi", 500, "--out", out, "--no-ray")
    return out


def evaluate_matcher(model, dataset):
    return evaluation.run_evaluation(EvaluateRecipe(model=str(model), dataset=str(dataset)))


def start_subprocess(*arguments, program="fpfactory", env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [BIN_DIRECTORY / program, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | (env or {}), text=True, **options)


def wait_for_subprocess(process):
    try:
        stdout, stderr = process.communicate(timeout=400)
    except subprocess.TimeoutExpired:
        kill_process_tree(process)
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_subprocess(*arguments, check=True, **options):
    """Run a command in a subprocess."""
    result = wait_for_subprocess(start_subprocess(*arguments, **options))
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def kill_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for process_in_tree in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process_in_tree.kill()
    process.wait()


def wait_until(condition, timeout_seconds=200):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} seconds"
        time.sleep(0.02)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_port_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def read_matching_files(directory, pattern="shards/*.tar"):
    paths = {path.relative_to(directory).as_posix(): path for path in sorted(Path(directory).glob(pattern))}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def read_shard_members(directory):
    """Return the content of every member of a dataset's shards, by name."""
    members = {}
    for path in sorted(Path(directory).glob("shards/*.tar")):
        with tarfile.open(path) as tar:
            members |= {member.name: tar.extractfile(member).read() for member in tar}
    return members


def flip_bit(path, offset=700):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def write_recipe(path, **values):
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path


def save_modified_model(name, directory, transform):
    """Save a copy of the bundled generator `name`, with `transform` applied to each weight tensor."""
    import safetensors.torch

    model = open_model(name, "generator")
    weights = safetensors.torch.load(model.read_weights())
    content = safetensors.torch.save({key: transform(weight) for key, weight in weights.items()})
    card = model.card.model_copy(update={"weights_sha256": hashlib.sha256(content).hexdigest()})
    save_model(open_store(directory), card, content)
    return directory


def patch_renderer_rounding(monkeypatch):
    """Flip the lowest bit of every rendered pixel, to simulate hardware that rounds differently."""
    from fpfactory.generation import renderer

    checked = renderer.Renderer._validate_and_quantize
    monkeypatch.setattr(renderer.Renderer, "_validate_and_quantize", lambda *arguments: checked(*arguments) ^ 1)
