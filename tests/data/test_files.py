import errno
import gzip
import shutil

import numpy as np
import pytest

from uc_jax import InputError, data
from uc_jax.data.formats import arrays
from uc_jax.data.labels import encode_labels, find_classes, flat_labels

CLEAN = "a,label,b\n1.5,cat,2\n-3,dog,4.25\n"
X = [[1.5, 2], [-3, 4.25]]


def csv(tmp_path, text, name="points.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("a,label,b", '"A","LABEL","B"'),
        "My points, 2026\n\n" + CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        ",a,label,b\n7,1.5,cat,2\n3,-3,dog,4.25",
    ],
)
def test_a_csv_as_people_save_it(tmp_path, text):
    found = data.load_data(csv(tmp_path, text))
    assert (found.x.tolist(), found.y.tolist(), found.x_test) == (X, ["cat", "dog"], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("1,0,2\n3,1,4\n", "no header with a column 'label'"),
        (CLEAN.replace("-3", ""), "empty cell in data row 2, 'a'"),
        (CLEAN[:-6], "empty cell in data row 2, 'b'"),
        (CLEAN.replace("4.25", "4 kg"), "'4 kg' in data row 2, 'b'"),
        (CLEAN.replace("4.25", "inf"), "infinity, in point 1"),
        (CLEAN.replace("1.5", "1,5"), "column 4 .* no name"),
        (CLEAN.replace("4.25", "4,25"), "same columns in each row"),
        (CLEAN.replace(",b", ",A"), "two columns 'a'"),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), "not a number"),
        (CLEAN.encode("utf-16"), "--encoding"),
        ("a,label\n1,0.5\n", "must hold classes"),
    ],
)
def test_a_bad_csv_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        data.load_data(csv(tmp_path, text))


def test_a_test_files_columns_are_matched_by_name(tmp_path):
    train, test = csv(tmp_path, CLEAN), csv(tmp_path, "B,A,Label\n2,1,dog\n", "test.csv")
    assert data.load_data(train, test_path=test).x_test.tolist() == [[1, 2]]
    with pytest.raises(InputError, match="lacks the input column 'b'"):
        data.load_data(train, test_path=csv(tmp_path, "c,a,label\n2,1,dog\n", "test.csv"))


def test_npz_files_and_the_digest(tmp_path, monkeypatch):
    path = tmp_path / "points.npz"
    np.savez(path, X_train=X, y_train=["cat", "dog"])
    assert data.load_data(path).digest() == data.load_data(csv(tmp_path, CLEAN)).digest()
    assert data.load_data(path).digest() != data.DataFile(np.array(X), np.array([0, 1])).digest()
    for contents, message in [
        ({"images": X}, "needs arrays x and y, and has images"),
        ({"x": X, "y": [0, 1], "x_test": X}, "needs both x_test and y_test"),
        ({"x": X, "y": [0, 1, 1]}, "for its 3 labels"),
        ({"x": X, "y": np.array([{}, {}])}, "plain arrays"),
    ]:
        np.savez(path, **contents)
        with pytest.raises(InputError, match=message):
            data.load_data(path)
    np.savez_compressed(path, x=np.zeros((2, 1000)), y=[0, 1])
    monkeypatch.setattr(arrays, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="past the limit"):
        data.load_data(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cut short"):
        data.load_data(path)


def test_idx_folders(tmp_path):
    def idx(array):
        return (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )

    images, labels = np.arange(18, dtype=np.uint8).reshape(3, 2, 3), np.uint8([2, 0, 1])
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(idx(images)),
        "train-labels-idx1-ubyte": idx(labels),
        "train-labels-idx1-ubyte.gz": gzip.compress(idx(labels)),
        "t10k-images.idx3-ubyte": idx(images[:1]),
        "t10k-labels.idx1-ubyte": idx(labels[:1]),
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    found = data.load_data(tmp_path)
    np.testing.assert_allclose(found.x, images[..., None] / 255)
    assert (found.y.tolist(), found.y_test.tolist()) == ([2, 0, 1], [2])
    shutil.copytree(tmp_path, tmp_path / "root/MNIST/raw", ignore=lambda *_: ["root"])
    for folder in "root", "root/MNIST":
        assert data.load_data(tmp_path / folder).digest() == found.digest()
    for name in "train-images-idx3-ubyte.gz", "t10k-images.idx3-ubyte":
        (tmp_path / name).write_bytes(files[name][:-5])
        with pytest.raises(InputError, match=f"{name} is cut short"):
            data.load_data(tmp_path)
        (tmp_path / name).write_bytes(files[name])


@pytest.mark.parametrize(
    ("labels", "outputs", "expected"),
    [
        (["10", "2", "1.0"], 10, [9, 1, 0]),
        ([1, -1], 1, [1, 0]),
        (["dog", " Cat", "cat"], 2, [1, 0, 0]),
        (["a", "A"], 2, [1, 0]),
        ([7, 3], None, [1, 0]),
        ([1, 2], 3, "from 0 or from 1: .*seq -s, 0 2. if they count from 0"),
        (["a", "A", "b"], None, "only in letter case"),
        ([4, 4], None, "1 values"),
    ],
)
def test_classes(labels, outputs, expected):
    flat = flat_labels("y", labels)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            find_classes([flat], outputs)
    else:
        assert encode_labels(flat, find_classes([flat], outputs)).tolist() == expected


def test_a_named_column_of_row_numbers_is_refused(tmp_path):
    rows = [f"{row + 1},{row % 3},{row // 15}" for row in range(30)]
    (tmp_path / "sorted.csv").write_text("\n".join(["Id,a,label", *rows]))
    with pytest.raises(InputError, match=r"'id' in .* numbers the rows"):
        data.load_data(tmp_path / "sorted.csv")


@pytest.mark.parametrize("points", [5000, 50_000])
@pytest.mark.parametrize("form", ["{}", "${:,}", "{} EUR"])
def test_a_price_is_no_label(points, form):
    prices = np.random.default_rng(0).lognormal(7, 1, points).astype(int)
    labels = flat_labels("y", [form.format(price) for price in prices])
    with pytest.raises(InputError, match=rf"take [\d,]+ values in {points:,} points, as a price"):
        find_classes([labels], None)
    assert len(find_classes([labels], None, np.unique(labels))) == len(set(prices))


@pytest.mark.parametrize("classes", [100, 1000])
def test_many_real_classes_are_taken(classes):
    generator = np.random.default_rng(0)
    even = generator.integers(classes, size=4 * classes)
    long_tail = np.repeat(np.arange(classes), classes // np.arange(1, classes + 1))
    for y in (
        even,
        long_tail,
        1000 * np.repeat(np.arange(classes), 2),
        np.char.add("n", even.astype(str)),
    ):
        assert find_classes([y], None).tolist() == sorted(set(y.tolist()))


def wrapped_memory_error():
    error = ValueError("cannot read the array")
    error.__cause__ = MemoryError()
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOMEM, "no room"),
        ValueError("Error tokenizing data. C error: out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        wrapped_memory_error(),
    ],
)
def test_out_of_memory_is_not_taken_for_damage(tmp_path, error):
    with (
        pytest.raises(MemoryError, match="out of memory while"),
        arrays.reading(tmp_path, "a table"),
    ):
        raise error
    path = tmp_path / "out of memory.csv"
    with pytest.raises(InputError, match="damaged"), arrays.reading(path, "a table"):
        raise ValueError(f"bad bytes in {path}")
