"""Progress on standard error, and results on standard output."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import pandas as pd
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from uc_jax.experiments import Claim
from uc_jax.runs.finishing import Progress

_COLOURS = {"holds": "green", "fails": "red", "inconclusive": "yellow"}
_LOG_EVERY_SECONDS = 10


class Bar:
    """A progress bar for a whole command. If standard error is a file, it logs lines instead.

    Args:
        stages: the name of each stage, in their order, with its rough share of the time.
    """

    def __init__(self, stages: Mapping[str, float]) -> None:
        self._stages, self._console = stages, Console(stderr=True, markup=False, highlight=False)
        # The text takes the rest of the line, and is cut short so that it never moves the bar.
        text = bars.TextColumn(
            "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
        )
        columns = bars.BarColumn(12), bars.TaskProgressColumn(), bars.TimeElapsedColumn(), text
        # Rich would send standard output to the bar's stream, even if the user redirected it.
        self._bar = bars.Progress(
            *columns,
            console=self._console,
            expand=True,
            transient=True,
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        )
        self._task = self._bar.add_task("starting", total=1)
        self._share, self._stage = 0.0, next(iter(stages))
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *details: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def __call__(self, stage: str, done: int, total: int) -> None:
        """Reports that `done` of `total` steps of a stage are done. The bar never moves back.

        `stage` may end in a colon and details, as in "posterior: KL 310". A name that is not one
        of the stages is shown as a loop within the current stage, and does not move the bar.
        """
        name, names = stage.partition(":")[0], list(self._stages)
        if is_stage := name in names:
            before = sum(self._stages[x] for x in names[: names.index(name)])
            reached = before + self._stages[name] * done / max(total, 1)
            self._share = max(self._share, reached / sum(self._stages.values()))
            self._stage = f"[{names.index(name) + 1}/{len(names)}] " * (len(names) > 1) + stage
        text = self._stage if is_stage else f"{self._stage}, {stage} {done}/{total}"
        self._bar.update(self._task, description=text, completed=self._share)
        now = time.monotonic()
        is_due = (is_stage and done == total) or now - self._logged > _LOG_EVERY_SECONDS
        if is_due and not self._console.is_terminal:
            self._say(f"{text} ({self._share:.0%}, after {now - self._started:.0f} s)")
            self._logged = now

    def of_runs(self, name: str) -> Progress:
        """The callback of a stage that counts runs, some of which may be stored already."""
        calls = itertools.count()

        def update(done: int, total: int) -> None:
            if not next(calls):
                self._say(f"{name}: {total - done} to run, {done} already done")
            self(f"{name}: {done}/{total}", done, total)

        return update

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Progress]:
    """The bar of a command whose one stage counts runs."""
    with Bar({label: 1}) as bar:
        yield bar.of_runs(label)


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
