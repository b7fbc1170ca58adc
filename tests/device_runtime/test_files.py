import errno
import os
import stat
import sys

import pytest

from device_runtime.errors import EdgeError
from device_runtime.files import write_atomically

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it cannot open a folder")


def fail_on_folders(monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_file_system_that_cannot_sync_a_folder_still_takes_files(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, errno.EINVAL)
    write_atomically(tmp_path / "ledger", b"spent")
    assert (tmp_path / "ledger").read_bytes() == b"spent"


def test_a_disk_that_fails_to_keep_the_name_is_reported(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, errno.EIO)
    with pytest.raises(EdgeError, match="cannot write"):
        write_atomically(tmp_path / "ledger", b"spent")
