"""A driver whose token does not match that of a head on loopback."""

import pytest

from tests.helpers import find_free_port, run_subprocess


@pytest.mark.parametrize(
    "environment",
    [
        {"RAY_AUTH_TOKEN": ""},
        {"RAY_AUTH_TOKEN": "0" * 64},
        {"RAY_AUTH_TOKEN": "", "RAY_AUTH_TOKEN_PATH": "no-such-file"},
        {"RAY_AUTH_MODE": "disabled"},
    ],
    ids=["missing", "wrong", "missing file", "disabled"],
)
def test_a_token_error_is_reported_in_one_line(cluster, tmp_path, environment):
    result = run_subprocess(
        "generate", "--out", tmp_path / "out", env=cluster.env | environment, cwd=tmp_path, check=False
    )
    assert result.stderr.startswith(f"error: the token for the Ray cluster at {cluster.address} is missing or wrong")
    assert result.stderr.count("\n") == 1
    assert result.returncode == 1
    assert not (tmp_path / "out").exists()


def test_a_closed_port_is_not_reported_as_a_token_error(tmp_path):
    environment = {"RAY_ADDRESS": f"127.0.0.1:{find_free_port()}", "RAY_AUTH_TOKEN": ""}
    result = run_subprocess("generate", "--out", tmp_path / "out", env=environment, check=False)
    assert result.stderr.startswith("error: no Ray cluster answers")
