import contextlib
import json
import re
from concurrent import futures

import numpy as np
import pytest

from uc_jax import InputError
from uc_jax.runs.folder import DamagedRunError, Record, open_store, read_run_file
from uc_jax.storage.files import atomic_write

RECORD = Record({"error": 0.25}, {"weights": np.arange(1000.0)})


def store(folder, **settings):
    found = open_store(folder, "sweep", settings or {"width": 8}, {})
    found.claim()
    return found


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")

    def fail():
        with atomic_write(path) as file:
            file.write(b"new")
            raise OSError("No space left on device")

    with pytest.raises(OSError, match=r"No space.*table\.csv"):
        fail()
    assert [(found, found.read_text()) for found in tmp_path.iterdir()] == [(path, "old")]


def test_a_run_comes_back_as_it_was_saved(tmp_path):
    store(tmp_path).save("run", RECORD)
    header, record = store(tmp_path).load("run")
    assert (header["format_version"], record.row) == (1, RECORD.row)
    np.testing.assert_array_equal(record.arrays["weights"], RECORD.arrays["weights"])
    assert store(tmp_path).load("other") is None


def test_other_settings_are_refused_even_without_the_manifest(tmp_path):
    store(tmp_path).save("run", RECORD)
    with pytest.raises(InputError, match="width=8, not 9"):
        store(tmp_path, width=9)
    (tmp_path / "uc_jax.json").unlink()
    with pytest.raises(InputError, match="width=8, not 9"):
        store(tmp_path, width=9)
    assert not (tmp_path / "uc_jax.json").exists()
    assert store(tmp_path).load("run")


def test_a_setting_that_was_added_later_takes_the_value_of_the_earlier_behaviour(tmp_path):
    store(tmp_path).save("run", RECORD)
    later = open_store(tmp_path, "sweep", {"width": 8, "new": (1, 2)}, {"new": (1, 2)})
    assert later.load("run")
    with pytest.raises(InputError, match="new=0, not 1"):
        open_store(tmp_path, "sweep", {"width": 8, "new": 1}, {"new": 0})


@pytest.mark.parametrize("checksum", [True, False])
def test_no_flipped_bit_gives_other_contents(tmp_path, checksum):
    path, arrays = tmp_path / "runs/sweep/run.npz", {"a": np.arange(1500.0), "b": np.arange(3)}
    store(tmp_path).save("run", Record(RECORD.row, arrays))
    header = read_run_file(path)[0]
    if not checksum:
        np.savez(path, header=json.dumps(header), **arrays)
    content = path.read_bytes()
    # The bytes that are not a member's values: the archive's records and the arrays' headers.
    starts = [found.start() for found in re.finditer(b"PK", content)]
    places = {x for start in starts for x in range(start, min(start + 190, len(content)))}
    for place in places:
        changed = bytearray(content)
        changed[place] ^= 1 << place % 8
        path.write_bytes(changed)
        with contextlib.suppress(DamagedRunError):
            found, record = read_run_file(path)
            np.testing.assert_equal((found, record.arrays), (header, arrays))


def test_a_run_that_was_rewritten_fails_its_checksum(tmp_path):
    store(tmp_path).save("run", RECORD)
    with np.load(path := tmp_path / "runs/sweep/run.npz") as arrays:
        header = arrays["header"]
    np.savez(path, header=header, weights=-RECORD.arrays["weights"])
    with pytest.raises(DamagedRunError, match="checksum"):
        read_run_file(path)


def test_of_jobs_that_start_together_with_different_settings_one_wins(tmp_path):
    with futures.ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(store, tmp_path, width=width) for width in range(8)]
    assert sorted(type(job.exception()).__name__ for job in jobs) == [
        "NoneType",
        *["TakenError"] * 7,
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-2000] + bytes([content[-2000] ^ 1]) + content[-1999:],
        lambda content: b"not an archive",
    ],
    ids=["empty", "truncated", "one bit", "text"],
)
def test_a_damaged_run_is_reported_and_counts_as_missing(tmp_path, caplog, damage):
    store(tmp_path).save("run", RECORD)
    path = tmp_path / "runs/sweep/run.npz"
    path.write_bytes(damage(path.read_bytes()))
    assert store(tmp_path).load("run") is None
    assert "run.npz is damaged" in caplog.text


def test_a_renamed_run_is_refused(tmp_path):
    store(tmp_path).save("run", RECORD)
    (tmp_path / "runs/sweep/run.npz").rename(tmp_path / "runs/sweep/other.npz")
    with pytest.raises(InputError, match="holds the run run"):
        store(tmp_path).load("other")


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (json.dumps({"format_version": 99}), "format 99.*upgrade"),
        ("{", "damaged"),
        ("[]", "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_left_alone(tmp_path, manifest, cause):
    (tmp_path / "uc_jax.json").write_text(manifest)
    with pytest.raises(InputError, match=cause):
        store(tmp_path)
    assert (tmp_path / "uc_jax.json").read_text() == manifest
