import io
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmark.suite.data import array_files
from stepmark.suite.data.tables import load_file, load_reference
from stepmark.suite.errors import InputError

X, Y = np.arange(6.0).reshape(3, 2), np.array([0, 1, 1])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("arrays") / "data.npz"


def load(path, classes=None, targets=None, **arrays):
    np.savez(path, **arrays)
    return load_file(path, targets=targets, inputs=None, classes=classes)


def test_flat_arrays_become_one_column(path):
    data = load(path, X=np.array([1, 2, 200], np.uint8), y=Y.astype(np.float16), targets=["power"])
    np.testing.assert_array_equal(data.train.x, np.array([[1.0], [2], [200]]), strict=True)
    np.testing.assert_array_equal(data.train.y, np.array([[0.0], [1], [1]]), strict=True)
    assert (data.input_names, data.output_names, data.test) == (("x",), ("power",), None)


@pytest.mark.parametrize(("dtype", "loaded"), [(np.uint8, np.uint8), (np.float64, np.float32)])
@pytest.mark.parametrize(("shape", "channels"), [((3, 6, 5), 1), ((3, 2, 6, 5), 2)])
def test_images(path, dtype, loaded, shape, channels):
    images = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    data = load(path, 2, x=images, y=Y[:, None] == 1)
    np.testing.assert_array_equal(data.train.x, images.reshape(3, channels, 6, 5).astype(loaded), strict=True)
    np.testing.assert_array_equal(data.train.y, Y, strict=True)


@pytest.mark.parametrize("kind", ["U", "S"])
def test_a_class_has_one_number_in_both_parts(path, kind):
    data = load(path, 3, x=X, y=np.array([*"cbc"], kind), x_test=X[:2], y_test=np.array([*"ca"], kind))
    assert (data.train.y.tolist(), data.test.y.tolist(), data.output_names) == ([2, 1, 2], [2, 0], (*"abc",))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.where(X == 5, np.nan, X)}, r"x\[2, 1\]: nan is not finite"),
        ({"x": np.where(X == 5, np.inf, X).astype(np.float16)}, r"x\[2, 1\]: inf is not finite"),
        ({"y": Y * -1e39}, r"y\[1\]: .* does not fit in float32"),
        ({"x": X.astype(object)}, "pickled"),
        ({"x": X + 1j}, "real numbers"),
        ({"x": X[:2]}, "x has 2 rows but y has 3"),
        ({"x": X[:0]}, "no rows"),
        ({"x": np.zeros((3, 8, 8, 3))}, "channels last"),
        ({"x": np.zeros((3, 1, 1, 1, 1))}, "images must be"),
        ({"x_test": X}, "both or neither"),
        ({"x_test": X[:, :1], "y_test": Y}, "save them alike"),
        ({"x": np.zeros((3, 4, 4), np.uint8), "x_test": np.zeros((3, 4, 4)), "y_test": Y}, "uint8.*float64"),
        ({"classes": 2, "x_test": X, "y_test": Y * 2}, r"y_test\[1\]: the label '2' is not a whole number"),
        ({"classes": 2, "x_test": X, "y_test": Y.astype(str)}, "text and the other numbers"),
        ({"classes": 2, "y": np.eye(2)[Y]}, "argmax"),
        ({"targets": ["a", "b"]}, "2 names but y has 1"),
    ],
)
def test_wrong_arrays(path, changes, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        load(path, **{"x": X, "y": Y, **changes})


def test_a_missing_array_lists_those_that_are_there(path):
    with pytest.raises(InputError, match=r"no array 'x'.*x_train, y_train"):
        load(path, x_train=X, y_train=Y)


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_VALUES"])
def test_limits(path, monkeypatch, limit):
    monkeypatch.setattr(array_files, limit, 5)
    with pytest.raises(InputError, match="the limit of"):
        load(path, x=X, y=Y)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 10_000), st.binary(max_size=1), st.sampled_from([np.savez, np.savez_compressed]))
def test_a_damaged_archive_is_refused_or_read_right(path, place, byte, save):
    save(stream := io.BytesIO(), x=X, y=Y)
    content = stream.getvalue()
    place %= len(content)
    path.write_bytes(content[:place] + (byte and byte + content[place + 1 :]))
    with suppress(InputError):
        data = load_file(path, targets=None, inputs=None, classes=2)
        assert (data.train.x.tolist(), data.train.y.tolist()) == (X.tolist(), Y.tolist())


@pytest.mark.parametrize(
    ("old", "new"), [(b"<f8", b",f8"), (b"}", b"("), (b"(3, 2), }      ", b"(9999999, 9), }")]
)
def test_a_wrong_array_header(path, old, new):
    np.save(stream := io.BytesIO(), X)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", stream.getvalue().replace(old, new))
        archive.writestr("y.npy", stream.getvalue())
    with pytest.raises(InputError, match="damaged"):
        load_file(path, targets=None, inputs=None, classes=None)


@pytest.mark.parametrize("layout", ["axes", "column axes", "mesh", "flat"])
@pytest.mark.parametrize("times", [3, 4])
def test_each_reference_value_stays_with_its_point(path, layout, times):
    x, t = np.linspace(-1, 1, 4), np.linspace(0, 1, times)
    mesh_x, mesh_t = np.meshgrid(x, t, indexing="ij")
    u = mesh_x + 10 * mesh_t
    x, t, u = {
        "axes": (x, t, u),
        "column axes": (x[:, None], t[:, None], u),
        "mesh": (mesh_x.T, mesh_t.T, u.T),
        "flat": (mesh_x.ravel(), mesh_t.ravel(), u.reshape(-1, 1)),
    }[layout]
    np.savez(path, x=x, t=t, u=u, v=-u)
    reference = load_reference(path, ["x", "t"], ["u", "v"])
    assert reference.x.shape == (4 * times, 2)
    np.testing.assert_allclose(reference.y, reference.x @ [[1, -1], [10, -10]], atol=1e-12)


def test_a_reference_grid_in_the_wrong_order(path):
    np.savez(path, x=np.arange(4), t=np.arange(3), u=np.zeros((3, 4)))
    with pytest.raises(InputError, match=r"u \[3, 4\].*index the unknowns \[x, t\]"):
        load_reference(path, ["x", "t"], ["u"])
