"""Ports of bfloat16, which NumPy lacks, in an artifact."""

import ctypes
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from compiler.ir import arith, tensor
from compiler.ir.dtype import BFLOAT16, FLOAT16, DType
from compiler.link.shipped import model
from tests.link import models

BF16 = ml_dtypes.bfloat16
X = np.array([[1, -2.5, 300], [1e30, 0.1, 0]]).astype(BF16)
OTHERS = {"half": np.ones(3, np.float16), "count": np.ones(3, np.uint16)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    x = tensor.placeholder(X.shape, BFLOAT16, "x")
    half, count = tensor.placeholder([3], FLOAT16, "half"), tensor.placeholder([3], DType.UINT16, "count")
    y = tensor.compute(
        X.shape, lambda i, j: x[i, j] * (arith.cast(half[j], BFLOAT16) + arith.cast(count[j], BFLOAT16)), "y"
    )
    out = tmp_path_factory.mktemp("bfloat16") / "artifact"
    models.build(out, models.device("cpu").target, tensor.Workload("twice", (x, half, count), (y,), ("y",)))
    return out


class Foreign:
    """As PyTorch's tensor of bfloat16: it speaks DLPack, and NumPy cannot take it."""

    def __init__(self, array):
        self.bits = array.view(np.uint16)

    def __array__(self, *_, **__):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def __dlpack__(self, **_):
        capsule = self.bits.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        model._DLTensor.from_address(address).code = 4
        return capsule


@pytest.mark.parametrize(
    "x", [X, X.view(np.uint16), X.astype(float).tolist(), Foreign(X), Foreign(np.asfortranarray(X))], ids=type
)
def test_each_form_of_the_same_numbers_gives_the_same_bits(folder, x):
    y = model.load(folder).run({"x": x, **OTHERS})["y"]
    assert y.dtype == np.uint16 and np.array_equal(model.from_bfloat16(y), 2 * X.astype(np.float32))


def test_outputs_may_have_the_type_itself(folder):
    assert np.array_equal(model.load(folder, bfloat16=BF16).run({"x": X, **OTHERS})["y"], X + X)
    for wrap in (np.asarray, Foreign):
        model.load(folder).run({"x": X, **OTHERS}, {"y": wrap(y := np.zeros_like(X))})
        assert np.array_equal(y, X + X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("x", np.ones(X.shape, dtype)) for dtype in ("float16", "float32", "int16", "V2", ">u2")),
        *((name, wrap(X[0])) for name in OTHERS for wrap in (np.asarray, Foreign)),
    ],
)
def test_no_other_type_of_two_bytes_is_taken_for_it_nor_it_for_one(folder, name, value):
    with pytest.raises(ValueError, match=f"'{name}' has type .*bfloat16"):
        model.load(folder).run({"x": X, **OTHERS, name: value})


@pytest.mark.parametrize(
    ("typestr", "dtype", "taker"), [("<V2", "", "x"), ("<f2", "torch.bfloat16", "x"), ("<f2", "torch.float16", "half")]
)
def test_a_device_array_is_known_by_its_own_type(folder, typestr, dtype, taker):
    loaded, interface = model.load(folder), {"typestr": typestr, "shape": (3,), "data": (64, False), "version": 2}
    loaded._kind, value = "cuda", SimpleNamespace(__cuda_array_interface__=interface, dtype=dtype)
    for port in loaded._inputs:
        if port.name == taker:
            assert loaded._array(value, port, "").address == 64
        else:
            with pytest.raises(ValueError, match="has type"):
                loaded._array(value, port, "")


def test_numbers_round_to_the_nearest_even():
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    floats = (upper | np.uint32([0, 0x7FFF, 0x8000, 0x8001])).view(np.float32)
    with np.errstate(invalid="ignore"):
        wanted = floats.astype(BF16).astype(np.float32)
    np.testing.assert_array_equal(model.from_bfloat16(model.to_bfloat16(floats)), wanted)
    assert model.from_bfloat16(model.to_bfloat16(2)) == 2


def test_both_examples_run_as_written_with_numpy_alone(folder):
    assert models.run(models.compile_example(folder)).split() == ["y:", *"222222"]
    section = (folder / "README.md").read_text().partition("## From Python")[2].partition("## From C")[0]
    code = "\n".join(line[4:] for line in section.splitlines() if line.startswith("    "))
    alone = "import sys; sys.modules.update(compiler=None, ml_dtypes=None); sys.path.insert(0, sys.argv[1])\n"
    assert models.run(sys.executable, "-I", "-B", "-c", alone + code, folder).count("2.") == 6
