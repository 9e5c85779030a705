"""Folders and Parquet files of images, and `ImageFormat`."""

import io
import json
import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from uc_jax import InputError
from uc_jax.data import ImageFormat, Images, load_data, load_unlabelled
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.files import load_test_points
from uc_jax.data.image_format import ImageOptions
from uc_jax.data.independence import Examination, Rows
from uc_jax.data.options import DataOptions
from uc_jax.data.points import as_points, as_test_points
from uc_jax.data.raw import as_raw
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.data.several import require_one_array

Image = pytest.importorskip("PIL.Image")


def pixels(seed, shape=(10, 12, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(image, kind="PNG", **how):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def write(folder, files):
    """`files` maps paths to bytes, or lists paths that each get a picture of their own."""
    if isinstance(files, str):
        files = {name: encoded(pixels(seed)) for seed, name in enumerate(files.split())}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_a_folder_gives_its_images_in_order_and_no_stray_file(tmp_path, caplog):
    write(tmp_path, "dog/b.PNG dog/a.png dog/deep/er/c.Jpeg cat/no_ending cat/z.png preview.png")
    strays = ".DS_Store cat/Thumbs.db cat/._z.png __MACOSX/cat/z.png README labels.csv dog/a.txt"
    write(tmp_path, dict.fromkeys(strays.split(), b"P1 no image"))
    write(tmp_path, "cat/.ipynb_checkpoints/z.png .cache/x/y.png")
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "labels.parquet")
    (tmp_path / "dog/round").symlink_to(tmp_path)
    (tmp_path / "cat/out").symlink_to(tmp_path.parent)
    (tmp_path / "Emu").mkdir()
    with caplog.at_level(logging.INFO):
        x, y, x_test, _ = load_data(tmp_path)
    assert y.tolist() == ["cat", "cat", "dog", "dog", "dog"]
    np.testing.assert_array_equal(list(x), [pixels(seed) for seed in (3, 4, 1, 0, 2)])
    assert x_test is None
    assert all(word in caplog.text for word in ("preview.png", "README", "Emu"))
    assert (x.classes_for(3), x.classes_for(2)) == (("Emu", "cat", "dog"), ("cat", "dog"))


@pytest.mark.parametrize(
    ("files", "y", "y_test", "said"),
    [
        ("Train/a/1.png Train/b/1.png TEST/b/1.png", "ab", "b", ""),
        ("seg_train/a/1.png seg_train/b/1.png seg_test/c/1.png", "ab", "c", ""),
        ("all/train/a/1.png all/train/b/1.png all/test/a/1.png", "ab", "a", ""),
        ("train/a/1.png train/b/1.png valid/a/1.png", "ab", None, "--test_data="),
        ("train/a/1.png test/b/1.png val/c/1.png", "a", "b", "val, since"),
        ("train/a/1.png train/b/1.png test/1.png", "ab", None, "test, which has no labels"),
        ("train/a/1.png test/a/1.png more/1.png", "a", "a", "more/1.png"),
        ("bus/1.png train/1.png", ["bus", "train"], None, ""),
        ("invalid/1.png valid/1.png", ["invalid", "valid"], None, ""),
        ("NA/1.png None/1.png", ["NA", "None"], None, ""),
    ],
)
def test_splits_are_told_from_classes(tmp_path, caplog, files, y, y_test, said):
    file = load_data(write(tmp_path, files))
    assert file.y.tolist() == list(y)
    assert (file.y_test if y_test is None else "".join(file.y_test)) == y_test
    assert said in caplog.text if said else not caplog.text


def test_validation_images_are_test_points_once_they_are_named(tmp_path, caplog):
    write(tmp_path, "train/a/1.png train/b/1.png val/b/1.png")
    for named in tmp_path / "val", tmp_path:
        np.testing.assert_array_equal(load_data(tmp_path, test_path=named).x_test[0], pixels(2))
        alone = load_test_points(named, DataOptions(), "classes")
        np.testing.assert_array_equal(list(alone.x_test), [pixels(2)])
    assert not caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("1.png 2.png", "no class, such as 1.png"),
        ("train/1.png test/1.png", "no class"),
        ("a/train/1.png a/test/1.png b/train/1.png", "splits inside its classes"),
        ("bus/1.png train/steam/1.png", "a split or a class"),
        ("train/a/1.png train_old/a/1.png", "both train and train_old"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_data(write(tmp_path, files))


def test_numbered_classes_that_sort_otherwise_as_text_need_their_order(tmp_path):
    def classes(names, outputs):
        folder = write(tmp_path / "_".join(names), " ".join(f"{x}/1.png" for x in names))
        return load_data(folder).x.classes_for(outputs)

    numbers = list(map(str, range(12)))
    for names in numbers, numbers[:3]:
        with pytest.raises(InputError, match=r"--classes=0,1,10,11,2,.* --classes=0,1,2,"):
            classes(names, 12)
    assert classes(["3", "7"], 2) == ("3", "7")
    assert classes([f"{x:0>2}" for x in numbers], 12)[10] == "10"


def test_every_mode_becomes_the_picture_that_a_viewer_shows(tmp_path):
    rgb, grey = pixels(0), pixels(1, (10, 12))
    colour, palette = Image.fromarray(rgb), Image.fromarray(rgb).quantize(16)
    (turned := Image.Exif())[0x0112] = 6
    animation = {"save_all": True, "append_images": [Image.fromarray(pixels(2)).quantize(16)]}
    cases = {
        "1.bmp": (encoded(Image.fromarray(grey > 127), "BMP"), 255 * (grey > 127)),
        "16.png": (encoded(grey.astype(np.uint16) * 257), grey),
        "cmyk.tif": (encoded(colour.convert("CMYK"), "TIFF"), rgb),
        "float.tiff": (encoded(np.float32(grey / 255), "TIFF"), grey),
        "la.png": (encoded(np.dstack([grey, rgb[..., 0]])), grey),
        "moving.gif": (encoded(palette, "GIF", **animation), palette.convert("RGB")),
        "odd_exif.png": (encoded(rgb, exif=b"Exif\0\0damaged!"), rgb),
        "p.png": (encoded(palette, transparency=bytes(range(16))), palette.convert("RGB")),
        "rgba.webp": (encoded(np.dstack([rgb, grey | 1]), "WEBP", lossless=True), rgb),
        "turned.png": (encoded(rgb, exif=turned), np.rot90(rgb, -1)),
        "turned.tif": (encoded(rgb, "TIFF", exif=turned), np.rot90(rgb, -1)),
    }
    x = load_unlabelled(write(tmp_path, {name: case[0] for name, case in cases.items()}))
    assert x.names == [str(tmp_path / name) for name in cases]
    assert as_raw(list(x)).digest() == x.digest()
    for image, (name, (_, wanted)) in zip(x, cases.items(), strict=True):
        wanted = np.broadcast_to(np.atleast_3d(wanted), np.shape(image))
        np.testing.assert_array_equal(image, wanted, err_msg=name)


def huge():
    file = bytearray(encoded(pixels(0), "BMP"))
    file[18:26] = np.array([10_000, 10_000], "<i4").tobytes()
    return bytes(file)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.jpg", b"", "damaged"),
        ("cut.jpg", encoded(pixels(0, (64, 64, 3)), "JPEG")[:-500], "truncated"),
        ("cut.png", encoded(pixels(0))[:-100], "truncated"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic" + bytes(40), "convert it"),
        ("script.png", encoded(pixels(0), "EPS"), "none of the formats"),
        ("huge.bmp", huge(), "scale it down"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_cannot_be_used_is_named_on_loading(tmp_path, name, content, message):
    write(write(tmp_path, "a/1.png b/1.png"), {f"b/{name}": content})
    with pytest.raises(InputError, match=f"b/{name} .*{message}"):
        load_data(tmp_path)


def test_a_broken_link_is_named(tmp_path):
    (write(tmp_path, "a/1.png b/1.png") / "b/gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match=r"gone\.png"):
        load_data(tmp_path)


def test_the_digest_and_the_ids_go_by_the_pixels(tmp_path):
    arrays = np.array([pixels(0), pixels(1), pixels(0)])
    files = {"a/1.png": encoded(arrays[0]), "a/2.png": encoded(arrays[1])}
    file = load_data(write(tmp_path, files | {"b/3.bmp": encoded(arrays[2], "BMP")}))
    paths = pd.Series(file.x.names, index=[5, 6, 7])
    forms = as_raw(paths), as_raw(list(file.x)), Images.of_array(arrays.transpose(0, 3, 1, 2) / 255)
    assert {x.digest() for x in forms} == {file.x.digest()} != {file.x[::2].digest()}
    assert file.digest() != file._replace(x=file.x[np.array([1, 0, 2])]).digest()
    for ids in file.x.ids(), row_ids(as_points(file.x, file.y).x)[0]:
        assert ids[0] == ids[2] != ids[1]


def shard(path, seeds, labels, names=("zebra", "ant"), **more):
    images = [{"bytes": encoded(pixels(seed)), "path": f"{seed}.png"} for seed in seeds]
    features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"img": images, "label": labels, **more})
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, row_group_size=2)
    return path


def test_parquet_shards_give_images_and_the_names_of_their_classes(tmp_path, caplog):
    shard(tmp_path / "data/train-00001-of-00002.parquet", [3], [1])
    shard(tmp_path / "data/train-00000-of-00002.parquet", [0, 1, 2], [0, 1, 0])
    hidden = shard(tmp_path / "data/test-00000-of-00001.parquet", [4], [-1])
    shard(tmp_path / "data/validation-00000-of-00001.parquet", [5], [0])
    write(tmp_path, "assets/card.png")
    x, y, x_test, _ = load_data(tmp_path)
    np.testing.assert_array_equal(list(x[::-1]), [pixels(seed) for seed in (3, 2, 1, 0)])
    assert y.tolist() == ["zebra", "ant"] * 2
    assert x.classes_for(2) == ("zebra", "ant")
    assert x_test is None
    assert "which has no labels" in caplog.text
    np.testing.assert_array_equal(load_data(tmp_path, test_path=tmp_path).x_test[0], pixels(5))
    np.testing.assert_array_equal(load_unlabelled(hidden, like=tmp_path)[0], pixels(4))
    assert load_data(tmp_path, classes=[0, 1]).y.tolist() == [0, 1, 0, 1]
    shard(tmp_path / "data/train-00001-of-00002.parquet", [3], [1], names=("ant", "zebra"))
    with pytest.raises(InputError, match="other columns or classes"):
        load_data(tmp_path)


def test_a_parquet_files_bad_row_is_named(tmp_path):
    with pytest.raises(InputError, match="data row 2"):
        load_data(shard(tmp_path / "a.parquet", [0, 1, 2], [0, -1, 1]))
    cells = [{"bytes": None, "path": "a.png"}, {"bytes": b"oh", "path": "b.png"}]
    pd.DataFrame({"image": cells, "label": [0, 1]}).to_parquet(write(tmp_path, "a.png") / "b.pq")
    with pytest.raises(InputError, match=r"data row 2 of .*b\.pq \(b\.png\) is damaged"):
        load_data(tmp_path / "b.pq")


def test_a_classs_subfolders_may_be_groups(tmp_path):
    classes = np.random.default_rng(0).choice(["ill", "well"], 40)
    write(tmp_path, " ".join(f"{x}/p{i}/{j}.png" for i, x in enumerate(classes) for j in range(4)))
    file = load_data(tmp_path)
    with pytest.raises(InputError, match="--group_column=subfolder"):
        guard_columns(as_points(file.x, file.y))
    guard_columns(as_points(file.x, file.y, keep_columns=["subfolder"]))
    assert as_points(file.x, file.y, "subfolder").units == 40
    assert len(set(load_data(tmp_path, group_column="subfolder").groups)) == 40


def test_images_go_with_no_other_kind_of_input(tmp_path):
    file = load_data(write(tmp_path / "images", "a/1.png b/1.png"))
    np.savez(other := tmp_path / "x.npz", x=np.eye(2), y=[0, 1])
    for call, message in [
        (lambda: load_data(tmp_path / "images", test_path=other), "are images, but .* numbers"),
        (lambda: load_unlabelled(other, like=tmp_path / "images"), "are images, but .* numbers"),
        (lambda: as_test_points(as_points(file.x, file.y), ["a"], ["a"]), "x_test holds texts"),
        (lambda: load_data(tmp_path / "images", text_column="a"), "is for a table"),
        (lambda: require_one_array("data", file.x), "only certify and bounds"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def examined(train, test=None):
    """What the guards have against the training images, or else against the test images."""
    sets = [as_points(x, np.arange(len(x)) % 2) for x in (train, test) if x]
    ids = row_ids(*(x.x for x in sets))
    rows = [Rows(x.x, find_repeats(own, x.y), x.y) for x, own in zip(sets, ids, strict=True)]
    found = Examination(rows[0], {"test": rows[1]} if test else {})
    return found.against("test").dependent if test else found.dependence


def test_the_guards_see_augmented_copies_and_pass_independent_pictures():
    images = [Image.fromarray(pixels(i, (8, 8, 3))).resize((64, 48 + i % 9)) for i in range(240)]
    train, test = images[:120], images[120:]
    assert not examined(train)
    assert not examined(train, test)
    for change in np.fliplr, lambda x: np.roll(x, (2, 3), (0, 1)):
        assert "flips, shifts" in examined(train + [Image.fromarray(change(x)) for x in train])
    assert "nearer" in examined(train, [x.resize((40, 40)) for x in train])


@pytest.mark.parametrize("grey", [False, True])
def test_a_format_resizes_as_torchvision_does_and_then_normalises(grey):
    torch = pytest.importorskip("torch")
    arrays = [pixels(0, (20, 31, 3)), pixels(1, (5, 4, 3))]
    mean, std = ([0.4], [0.2]) if grey else ([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    form = ImageFormat("6x8", "channels_first", mean, std, grey)
    points = as_points(list(map(Image.fromarray, arrays)), [0, 1]).encoded(form)
    for found, array in zip(points.x[:], arrays, strict=True):
        array = array @ [[0.299], [0.587], [0.114]] if grey else array
        x = torch.tensor(array.transpose(2, 0, 1)[None] / 255)
        x = torch.nn.functional.interpolate(x, (6, 8), mode="bilinear", antialias=True)[0].numpy()
        undone = found * np.reshape(std, (-1, 1, 1)) + np.reshape(mean, (-1, 1, 1))
        np.testing.assert_allclose(undone, x, atol=1.5 / 255)
    np.testing.assert_array_equal(points.take(np.array([1])).x[:], points.x[1:])
    assert ImageFormat.read(json.loads(json.dumps(form.describe()))) == form


def test_a_formats_open_fields_come_from_the_images_form():
    grey = pixels(0, (3, 10, 12))
    np.testing.assert_array_equal(ImageFormat()(grey), grey[..., None] / np.float32(255))
    assert [x.grey for x in ImageFormat().choices(grey)] == [True, False]
    assert ImageFormat(mean=[0.1] * 3).fitted(grey, "channels_first")(grey).shape == (3, 3, 10, 12)
    mixed = as_raw([Image.fromarray(grey[0]), Image.fromarray(grey[0].T)])
    with pytest.raises(
        InputError, match=r"--image_size: image 0 of x is 10x12 and image 1 .* 12x10"
    ):
        ImageFormat()(mixed)
    with pytest.raises(InputError, match=r"floats in \[0, 1\]"):
        ImageFormat(8)(grey.astype(float))
    assert ImageOptions().image_format() is None
    assert ImageOptions(image_size="8", image_channels=1).image_format() == ImageFormat(
        8, grey=True
    )


@pytest.mark.parametrize(
    "given",
    [{"size": x} for x in ("big", 0, "3x4x5")]
    + [{"mean": 123.7}, {"std": 0}, {"mean": [0, 0]}, {"layout": "up"}]
    + [{"mean": [0] * 3, "grey": True}],
)
def test_an_unusable_format_is_refused(given):
    with pytest.raises(InputError, match="image_"):
        ImageFormat(**given)


@pytest.mark.whole
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_pixels(tmp_path):
    content = encoded(Image.fromarray(pixels(0)).resize((600, 600)), "JPEG")
    for name, count in ("few", 64), ("many", 320):
        write(tmp_path / name, {f"{i % 2}/{i}.jpg": content for i in range(count)})
    script = """if True:
        import re, sys
        from uc_jax import data
        for folder in sys.argv[1:]:
            x = data.ImageFormat()(data.load_data(folder).x)
            total = sum(x[row : row + 1].sum() for row in range(len(x)))
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    command = [sys.executable, "-c", script, tmp_path / "few", tmp_path / "many"]
    few, many = map(int, subprocess.check_output(command).split())
    assert 1024 * (many - few) < 256 * 600 * 600 * 3 / 3
