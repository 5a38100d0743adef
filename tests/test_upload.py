"""The files that `ray job submit --working-dir .` sends to a cluster."""

import shutil
import zipfile

from tests.helpers import REPOSITORY_ROOT


def test_the_upload_holds_the_code_once_and_no_print(tmp_path):
    from ray._private.runtime_env.packaging import create_package

    ignored = shutil.ignore_patterns(".venv", ".tools", ".git", "*_cache", "out", "data", "tests")
    checkout = shutil.copytree(REPOSITORY_ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)
    prints = ["a.BMP", "scans/b.TIF", "scans/c", "d.JPG", "jobs/e.jp2", "manifests/x/f.An2", "models/g.WSQ", "h.csv"]
    for name in [*prints, "mine.yaml"]:
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).touch()
    create_package(checkout, tmp_path / "upload.zip", include_gitignore=True)
    uploaded_names = set(zipfile.ZipFile(tmp_path / "upload.zip").namelist())
    assert {name.partition("/")[0] for name in uploaded_names} == {"fpfactory", "jobs", "manifests", "mine.yaml"}
    assert not {name.rpartition("/")[2] for name in uploaded_names} & {name.rpartition("/")[2] for name in prints}
    package_files = [
        path for path in REPOSITORY_ROOT.glob("fpfactory/**/*.*", recurse_symlinks=True) if path.suffix != ".pyc"
    ]
    assert {path.relative_to(REPOSITORY_ROOT).as_posix() for path in package_files} <= uploaded_names
