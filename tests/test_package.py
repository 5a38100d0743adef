"""The project as users install it, away from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from fpfactory.dataset.dataset import Dataset
from tests.helpers import REPOSITORY_ROOT, run_subprocess

pytestmark = pytest.mark.slow
PIP_FLAGS = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def run_pip(python, command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "--python", python, command, *PIP_FLAGS, *arguments], check=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_works_beside_factory_boy_and_a_projects_own_models(tmp_path, origin):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # which leaves out the editable checkout
    if origin == "wheel":
        run_pip(python, "wheel", "--wheel-dir", tmp_path, REPOSITORY_ROOT)
    elif not (REPOSITORY_ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    source = next(tmp_path.glob("*.whl"), f"git+{REPOSITORY_ROOT.as_uri()}")
    run_pip(python, "install", "--ignore-installed", source)
    assert [path.name for path in packages.iterdir() if (path / "__init__.py").exists()] == ["fpfactory"]
    templates = list(REPOSITORY_ROOT.glob("fpfactory/formats/html/*.html"))
    assert templates
    for template in templates:
        assert (packages / template.relative_to(REPOSITORY_ROOT)).exists()

    project_directory = tmp_path / "project"
    (project_directory / "models").mkdir(parents=True)
    (project_directory / "models/__init__.py").write_text("raise RuntimeError('the wrong models')")
    options = {
        "cwd": project_directory,
        "env": {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""},
    }
    flags = ["--identities", 2, "--seed", 7, "--out", "dataset", *(["--workers", 1] if origin == "wheel" else [])]
    run_subprocess("generate", *flags, program=Path(python.parent, "fpfactory"), **options)
    example = re.search(r"```python\n(.*?)```", (REPOSITORY_ROOT / "README.md").read_text(), re.DOTALL)[1]
    checks = f"""
import factory, numpy
assert factory.Faker and fpfactory.__file__.startswith({str(packages)!r})
numpy.save("finger", [sample.image for sample in synthesizer.finger(1)])
"""
    run_subprocess(
        "-c", example + checks, program=python, **options | {"env": options["env"] | {"OMP_NUM_THREADS": "2"}}
    )
    stored = [sample.image for sample in Dataset(project_directory / "dataset").finger(1)]
    assert np.array_equal(np.load(project_directory / "finger.npy"), stored)
