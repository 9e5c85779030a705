"""Progress on standard error, and results on standard output."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import pandas as pd
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from uc_jax.experiments import Claim
from uc_jax.runs.finishing import Progress

_COLOURS = {"holds": "green", "fails": "red", "inconclusive": "yellow"}
_LOG_EVERY_SECONDS = 10


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Progress]:
    """A bar on a terminal. A batch job's log gets a line every few seconds."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = "{task.description}", bars.BarColumn(), bars.MofNCompleteColumn()
    bar = bars.Progress(*columns, bars.TimeElapsedColumn(), console=console)
    task = bar.add_task(label, total=None)
    started = time.monotonic()
    logged: float | None = None

    def update(done: int, total: int) -> None:
        nonlocal logged
        now = time.monotonic()
        bar.update(task, completed=done, total=total)
        if logged is None:
            console.print(f"{label}: {total - done} to run, {done} already done")
            logged = now
        elif not console.is_terminal and (done == total or now - logged > _LOG_EVERY_SECONDS):
            console.print(f"{label}: {done}/{total} after {now - started:.0f} s")
            logged = now

    with bar if console.is_terminal else contextlib.nullcontext():
        yield update


@contextlib.contextmanager
def show_stages() -> Iterator[Callable[[str, int, int], None]]:
    """The same for one run, whose stage comes with its latest figures."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = bars.BarColumn(20), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    bar = bars.Progress(*columns, "{task.description}", console=console, transient=True)
    task = bar.add_task("", total=None)
    started = logged = time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        nonlocal logged
        now = time.monotonic()
        bar.update(task, description=stage, completed=done, total=total)
        if not console.is_terminal and (done == total or now - logged > _LOG_EVERY_SECONDS):
            console.print(
                f"{stage} ({done / total:.0%}, after {now - started:.0f} s)", soft_wrap=True
            )
            logged = now

    with bar if console.is_terminal else contextlib.nullcontext():
        yield update


def print_table(header: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table)


def print_verdicts(claims: Sequence[Claim]) -> None:
    rows: list[list[str | Text]] = [
        [claim.id, Text(claim.verdict, _COLOURS[claim.verdict]), claim.evidence["summary"]]
        for claim in claims
    ]
    print_table(["claim", "verdict", "evidence"], rows)


def print_unstopped(runs: pd.DataFrame) -> None:
    for status, count in runs["status"].value_counts().items():
        if status != "ok":
            total = len(runs)
            print(f"{count} of {total} runs are marked {status}, and left out of verdicts.")
