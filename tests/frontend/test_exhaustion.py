"""A machine that runs out of disk or memory does not blame the upload."""

import errno
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

from compiler.frontend import upload
from compiler.options import Options
from tests.onnx.test_files import WHOLE, zipped

STEPS = [(zipfile.ZipFile, "_RealGetContents"), (zipfile.ZipFile, "open"), (np.lib.format, "open_memmap")]


@pytest.fixture(params=STEPS, ids=[name for _, name in STEPS])
def read_failing(request, tmp_path, monkeypatch):
    def read(number):
        def fail(*_args, **_keywords):
            raise OSError(number, os.strerror(number))

        (tmp_path / "m.zip").write_bytes(zipped({"m.onnx": WHOLE}))
        monkeypatch.setattr(*request.param, fail)
        return upload.read(tmp_path / "m.zip", Options(constants={"x": Path("x.npy")}))

    return read


@pytest.mark.parametrize(
    ("number", "kind"), [(errno.ENOSPC, OSError), (errno.EDQUOT, OSError), (errno.ENOMEM, MemoryError)]
)
def test_exhaustion_is_raised(read_failing, number, kind):
    with pytest.raises(kind):
        read_failing(number)


def test_another_error_is_a_finding(read_failing):
    assert read_failing(errno.EINVAL).findings[0].severity == "error"
