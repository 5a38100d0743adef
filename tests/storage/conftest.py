import errno
import os

import pytest


@pytest.fixture
def no_hard_links(monkeypatch):
    """As on FAT, SMB and the FUSE mounts of object stores."""

    def raise_permission_error(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", raise_permission_error)
