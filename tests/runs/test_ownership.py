"""The rule for what may be overwritten, on files alone."""

import os
import shutil
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from uc_jax import InputError
from uc_jax.figures.drawing import save_figures
from uc_jax.runs.folder import open_store
from uc_jax.storage.destination import Destination, output_folder
from uc_jax.storage.files import atomic_files, write_text
from uc_jax.storage.ownership import RECORD

RELEASED = Path(__file__).parents[1] / "release" / "2d1485c"


def test_our_file_is_replaced_until_the_user_changes_it(tmp_path):
    path = tmp_path / "sweep.csv"
    for text in "first", "second", "third":
        write_text(path, text)
    path.write_text("third, with a remark")
    for attempt in lambda: output_folder(tmp_path, "sweep"), lambda: write_text(path, "fourth"):
        with pytest.raises(InputError, match=r"sweep\.csv has changed"):
            attempt()
    assert path.read_text() == "third, with a remark"
    path.unlink()
    write_text(path, "fourth")
    assert path.read_text() == "fourth"


@pytest.mark.parametrize(
    "make",
    [Path.touch, Path.mkdir, os.mkfifo, lambda path: path.symlink_to("nowhere")],
    ids=["empty", "folder", "pipe", "broken link"],
)
def test_whatever_the_user_adds_later_is_not_ours(tmp_path, make):
    write_text(tmp_path / "sweep.csv", "ours")
    make(tmp_path / "figure4.png")
    assert output_folder(tmp_path, "sweep") == tmp_path
    with pytest.raises(InputError, match=r"figure4\.png is not from uc-jax"):
        output_folder(tmp_path, "sweep figures")


def test_a_kill_between_the_record_and_the_move_leaves_the_old_file_ours(tmp_path, monkeypatch):
    write_text(path := tmp_path / "sweep.csv", "old")
    replace = Path.replace

    def killed(source, target):
        if target == path:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        for text in "lost", "lost again":
            with pytest.raises(KeyboardInterrupt):
                write_text(path, text)
    write_text(path, "new")
    assert path.read_text() == "new"


def test_jobs_that_check_and_write_at_once_refuse_nothing(tmp_path):
    def job(index):
        write_text(output_folder(tmp_path, "sweep") / "sweep.csv", str(index))
        write_text(tmp_path / f"{index}.csv", "")

    with futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(job, [*range(16), *range(16)]))
    assert int((tmp_path / "sweep.csv").read_text()) in range(16)


def test_a_transaction_deletes_nothing_of_the_users(tmp_path):
    theirs = [tmp_path / name for name in ("drawn.npz", ".lock", ".download.partial")]
    leftover = tmp_path / f".history.csv.{'0' * 32}.partial"
    for path in *theirs, leftover:
        path.write_text("mine")
        os.utime(path, (0, 0))
    with atomic_files(tmp_path, "summary", outdated=["drawn.npz"]) as staging:
        write_text(staging / "summary", "")
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert not leftover.exists()
    (tmp_path / ".pending").mkdir()
    (todo := tmp_path / ".pending/todo").touch()
    with pytest.raises(InputError, match="pending"), atomic_files(tmp_path, "summary") as staging:
        write_text(staging / "summary", "")
    assert todo.exists()


def test_a_users_arrays_under_a_runs_name_are_not_taken_for_a_damaged_run(tmp_path):
    store = open_store(tmp_path, "sweep", {}, {})
    store.claim()
    np.savez(store.path("run"), weights=np.ones(3))
    with pytest.raises(InputError, match="not a run file"):
        store.load("run")


@pytest.mark.parametrize("name", ["history.csv", "split.npz", "prior.npz", "drawn.npz"])
def test_a_releases_folder_is_ours_but_for_what_the_user_put_there(tmp_path, name):
    folder, outputs = shutil.copytree(RELEASED / "learnt", tmp_path / "x"), ("certificate",)
    outputs += ("drawn network",)
    assert output_folder(folder, *outputs) == folder
    if name.endswith(".npz"):
        np.savez(folder / name, train=np.arange(3))
    else:
        (folder / name).write_text("step,loss\n1,0.5\n")
    with pytest.raises(InputError, match=name):
        output_folder(folder, *outputs)


def test_a_figure_with_no_record_is_ours_only_if_it_is_drawn_as_ours_beside_ours(tmp_path):
    folder, figure = shutil.copytree(RELEASED / "sweep", tmp_path / "sweep"), Figure((1, 1))
    for place in folder, tmp_path:
        save_figures(iter([("figure4", figure)]), place)
        (place / RECORD).unlink()
    assert output_folder(folder, "sweep figures") == folder
    with pytest.raises(InputError, match="figure4"):
        output_folder(tmp_path, "sweep figures")
    for name in "figure4.pdf", "figure4.png":
        figure.savefig(folder / name)
        with pytest.raises(InputError, match=name):
            output_folder(folder, "sweep figures")


@pytest.mark.parametrize("spelling", ["out/sweep.csv", "out/../out/sweep.csv", "soft", "hard"])
def test_an_input_is_not_replaced_under_any_name(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    write_text(Path("out/sweep.csv"), "ours")
    Path("soft").symlink_to("out/sweep.csv")
    Path("hard").hardlink_to("out/sweep.csv")
    shutil.copy("out/sweep.csv", "out/copy.csv")
    assert output_folder("out", "sweep", inputs=["out/copy.csv", "", "x" * 999]) == Path("out")
    with pytest.raises(InputError, match="is an input"):
        output_folder(tmp_path / "out", "sweep", inputs=[spelling])


def test_a_taken_default_gives_way_to_the_same_free_name_each_time(tmp_path):
    (tmp_path / "results").write_text("a file")
    open_store(tmp_path / "results-2", "sweep", {"width": 9}, {}).claim()
    said = []
    default = Destination(tmp_path / "results", ("sweep",), on_move=said.append)
    for _ in range(2):
        store = default.open(lambda folder: open_store(folder, "sweep", {"width": 8}, {}))
        store.claim()
        assert store.folder == tmp_path / "results-3"
    assert [line.partition(",")[0] for line in said] == [f"Writing to {store.folder}"] * 2
    with pytest.raises(InputError, match="it is a file"):
        Destination(tmp_path / "results", ("sweep",)).folder()
