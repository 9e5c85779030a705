"""Scores each measure of a table. docs/study.md defines the scores."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from threadpoolctl import threadpool_limits

from uc_jax import _checks, _latex
from uc_jax._tracing import host_only
from uc_jax.study import information, lines
from uc_jax.study.columns import Columns, select
from uc_jax.study.grid import SettingGrid, groups

TITLES = {
    "granulated_tau": "granulated τ",
    "kendall_tau": "Kendall's τ",
    "cmi": "CMI",
    "sign_error_mean": "mean sign error",
    "sign_error_p90": "90%",
    "sign_error_max": "max",
}
# The scores that have intervals, each with the least value that it can take.
_WITH_INTERVALS = {"kendall_tau": -1, "granulated_tau": -1, "cmi": 0, "sign_error_mean": 0}
# Three networks are in order or in reverse by chance one time in three. If most runs were left out,
# the rest are a biased sample too, so more are needed.
_LEAST_NETWORKS, _LEAST_SURVIVORS = 4, 10
# With fewer networks that repeat a setting, all resamples often agree by chance.
_LEAST_REPEATS = 12
_COUNTS = ["environments", "networks"]


class Scores(NamedTuple):
    """The outcome of `evaluate`.

    Attributes:
        table: the frame that `score` returns.
        by_hyperparameter: each measure's granulated τ along each hyperparameter that varies.
        sign_errors: for each measure, the error in each environment that was kept, indexed by the
            hyperparameter that changes in it.
        measures: each measure's values on the networks that were scored.
        gap: their gaps.
        notes: sentences on what was left out, and why.
    """

    table: pd.DataFrame
    by_hyperparameter: pd.DataFrame
    sign_errors: dict[Hashable, pd.Series]
    measures: pd.DataFrame
    gap: np.ndarray
    notes: tuple[str, ...]

    def ranking(self) -> pd.DataFrame:
        """Returns `table` from the largest granulated τ down, and by Kendall's τ among equals."""
        return self.table.sort_values(["granulated_tau", "kendall_tau"], ascending=False)


@host_only()
def score(
    table: pd.DataFrame,
    hyperparameters: Iterable[Hashable],
    gap: Hashable = "generalization_gap",
    measures: Iterable[Hashable] | None = None,
    test_size: int = 10_000,
    *,
    resamples: int = 100,
    seed: int = 0,
) -> pd.DataFrame:
    """Scores how well each measure predicts the generalization gap.

    A measure is expected to rise with the gap. Rows with equal hyperparameters are seeds.

    Args:
        table: a row for each network. Those with no gap, or whose `status` is `epoch_limit` or
            `diverged`, are left out. A missing value leaves its row out of that measure's scores.
        hyperparameters: the names of their columns. A seed is none of them.
        gap: the name of the column of the test error less the training error, as a fraction.
        measures: the columns to score. By default, all other columns of numbers, but for those
            named as a seed, an ID, a single layer, a standard error, or a figure from test data,
            and those whose values are dates, or restate the gap or a test error.
        test_size: the number of test points, which sets the weights of the sign error.
        resamples: how often the seeds are resampled, for the intervals. 0 gives none.
        seed: the random seed of the resampling.

    Returns:
        A frame indexed by measure, with `kendall_tau`, `granulated_tau`, `cmi`, `sign_error_mean`,
        `sign_error_p90`, `sign_error_max`, and the numbers of `environments` and `networks` behind
        them. The first four have 95% intervals, as `cmi_low` and `cmi_high`, and each
        hyperparameter has its own τ, as `granulated_tau_width`. A score that the table cannot give
        is NaN, and `attrs["notes"]` says why.

    Notes:
        Ties and missing values:

        - A tie has sign 0. It adds nothing to τ, is half a sign error, and is a third value in
          `cmi`.
        - A row with no gap is left out, and so is a last row that alone has no hyperparameter, such
          as a row of averages. The notes count them.
        - A measure with missing values is scored on the other rows, which `networks` counts, so its
          scores are of another set of networks. An infinity is not missing.
        - A missing hyperparameter is a value of its own. Texts that differ only in their Unicode
          composition are one value. A hyperparameter that is a date or an ID, and is unique to most
          rows, is left out.
        - An incomplete grid is scored on the settings that exist. If no two settings differ in only
          one hyperparameter, granulated τ leaves that hyperparameter out.

        Small tables:

        - There are no scores from fewer than four networks, or from fewer than ten if those are
          under half of the rows.
        - With one seed there are no intervals. An environment needs about four seeds in each of its
          two settings, or more in one to make up for the other.
        - If fewer than 12 networks repeat a setting, an interval narrower than 0.01 is not given.
        - `cmi` skips a set of hyperparameters with over 512 combinations of values.

        A column named as test or validation data, such as `test_acc`, `valLoss` or `loss_gap`, is
        never ranked. A test figure under another name, such as `top1`, would rank first and predict
        nothing. So unless `measures` lists it, a column is left out, with a note, if it restates an
        outcome: the gap, or a column named as a test error, accuracy or loss. That is so if it is

        - a linear function of an outcome, or of its logarithm;
        - an error or an accuracy, perhaps in per cent, whose difference from another column is the
          gap;
        - such an error that is never below the gap, and equals it on at least half of the rows, as
          where networks interpolate; or
        - in an outcome's order or its reverse, with no exception, over 20 distinct values or 20
          pairs of seeds.

        The first three must hold to within rounding, on enough rows to rule out chance. A column
        that the hyperparameters determine is kept, and so is one named as a training figure. A test
        error goes unnoticed if the training errors vary, and the table has neither them nor another
        test error.

    References:
        Jiang et al., "Fantastic generalization measures and where to find them", 2020,
        arXiv:1912.02178. Dziugaite et al., "In search of robust measures of generalization", 2020.

    Examples:
        >>> gaps, norms = [0.4, 0.1, 0.2, 0.3], [9, 5, 4, 7]
        >>> table = pd.DataFrame({"width": [1, 2, 4, 8], "gap": gaps, "norm": norms})
        >>> print(f"{score(table, ['width'], 'gap')['kendall_tau']['norm']:.2f}")
        0.67
    """
    options = {"resamples": resamples, "seed": seed}
    return evaluate(table, hyperparameters, gap, measures, test_size, **options).table


@host_only()
def evaluate(
    table: pd.DataFrame,
    hyperparameters: Iterable[Hashable],
    gap: Hashable = "generalization_gap",
    measures: Iterable[Hashable] | None = None,
    test_size: int = 10_000,
    *,
    resamples: int = 100,
    seed: int = 0,
) -> Scores:
    """Like `score`, but also returns the details that the figures show.

    Args:
        table: a row for each network.
        hyperparameters: the names of their columns.
        gap: the name of the gap's column.
        measures: the columns to score.
        test_size: the number of test points.
        resamples: how often the seeds are resampled.
        seed: the random seed of the resampling.

    Returns:
        The scores, each environment's sign error, and the notes.
    """
    test_size = _checks.whole("test_size", test_size, 1, 2**53)
    resamples = _checks.whole("resamples", resamples, 0, 1000)
    seed = _checks.whole("seed", seed, 0, 2**63 - 1)
    columns = select(table, hyperparameters, gap, measures)
    alike = collections.defaultdict(list)
    for name, column in columns.measures.items():
        alike[np.packbits(column.notna()).tobytes()].append(name)
    parts, errors, notes = [], dict[Hashable, pd.Series](), list(columns.notes)
    for names in alike.values():
        part, environments, remarks = _score(columns, names, test_size, resamples, seed)
        parts.append(part)
        errors |= dict(environments.items())
        # Measures with missing values may lack a score for that reason alone.
        if len(names) == max(map(len, alike.values())):
            notes += remarks
        elif "kendall_tau" not in part and part["networks"].any():
            notes.append(f"Too few networks have a value to score {', '.join(map(str, names))}.")
    axes = columns.hyperparameters.columns
    each = [f"granulated_tau_{name}" for name in axes]
    intervals = [f"{name}_{end}" for name in _WITH_INTERVALS for end in ("low", "high")]
    scores = [*_WITH_INTERVALS, "sign_error_p90", "sign_error_max", *_COUNTS, *intervals, *each]
    found = (
        pd.concat(parts).reindex(columns.measures.columns, columns=scores).rename_axis("measure")
    )
    found[_COUNTS] = found[_COUNTS].fillna(0).astype(int)
    if short := np.sum(found["networks"] < len(columns.gap)):
        notes.append(
            f"Values are missing for {short} of the measures, scored without those networks."
        )
    found.attrs["notes"] = said = tuple(dict.fromkeys(notes))
    by_axis = found[each].set_axis(axes, axis=1)
    return Scores(found, by_axis, errors, columns.measures, columns.gap, said)


def _score(
    columns: Columns, names: list[Hashable], test_size: int, resamples: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The scores, sign errors and notes of measures that have values on the same networks."""
    rows, axes = np.flatnonzero(columns.measures[names[0]].notna()), columns.hyperparameters.columns
    found: dict[str, Any] = {"networks": len(rows)}
    if len(rows) < (least := max(_LEAST_NETWORKS, min(_LEAST_SURVIVORS, -(-columns.rows // 2)))):
        reason = (
            f"There are no scores from {len(rows)} of {columns.rows:,} networks: so few could be "
            f"in any order by chance, and at least {least} are needed."
        )
        return pd.DataFrame(found, names), pd.DataFrame(columns=names, dtype=float), [reason]
    codes = np.zeros((len(rows), len(axes)), int)
    for index, (_, column) in enumerate(columns.hyperparameters.iloc[rows].items()):
        codes[:, index] = pd.factorize(column, use_na_sentinel=False)[0]
    order = np.argsort(groups(codes), kind="stable")
    grid, gap = SettingGrid(codes[order]), columns.gap[rows[order]]
    values = columns.measures[names].to_numpy()[rows[order]]
    weights = grid.weights(np.random.default_rng(seed), resamples)

    given, too_fine = information.conditions(grid.codes)
    # The matrix products are too small to gain from threads.
    with threadpool_limits(1):
        pairs = [information.kendall_and_cmi(x, gap, given, weights) for x in values.T]
    along = lines.granulated(grid, values, gap, weights)
    has_pairs = np.array([len(x.first) > 0 for x in grid.neighbours], bool)
    signs = lines.sign_errors(grid, values, gap, test_size)
    samples = {"kendall_tau": [x for x, _ in pairs], "cmi": [x for _, x in pairs]}
    if has_pairs.any():
        samples["granulated_tau"] = list(along[has_pairs].mean(axis=0))
    if len(signs.errors):
        moved = signs.influence.T @ (weights - 1)
        samples["sign_error_mean"] = list(signs.errors.mean(axis=0)[:, None] + moved)
        found["sign_error_p90"], found["sign_error_max"] = np.quantile(signs.errors, [0.9, 1], 0)
    few, withheld = len(rows) - len(grid.seeds) < _LEAST_REPEATS, False
    for name, each in samples.items():
        ends = np.clip(np.array([*map(_interval, each)]).T, _WITH_INTERVALS[name], 1)
        too_sure = few & (ends[2] - ends[1] < 0.01)
        ends[1:, too_sure], withheld = np.nan, withheld or too_sure.any()
        found |= dict(zip([name, f"{name}_low", f"{name}_high"], ends, strict=True))
    found |= {f"granulated_tau_{name}": x[:, 0] for name, x in zip(axes, along, strict=True)}
    fewest, most = grid.seeds.min(), grid.seeds.max()
    remarks = {
        "No setting has two seeds, so there are no intervals.": most == 1,
        "Some settings have one seed, and the intervals leave out their noise.": fewest == 1 < most,
        f"No two settings differ in only {', '.join(map(str, axes[~has_pairs]))}, so granulated τ "
        "leaves that out.": not has_pairs.all(),
        "Some scores have no interval, since too few seeds repeat a setting.": withheld,
        "No hyperparameter varies, so there is no granulated τ.": axes.empty,
        "No environment is kept, so there are no sign errors. One needs about four seeds in each "
        "setting, and gaps that differ by more than the test set's noise.": not len(signs.errors),
        f"CMI skips {too_fine} sets of hyperparameters with over {information.MAX_GROUPS} "
        "combinations of values.": too_fine,
    }
    environments = pd.DataFrame(signs.errors, axes[signs.axes], names)
    scores = pd.DataFrame(found | {"environments": len(signs.errors)}, names)
    return scores, environments, [remark for remark, applies in remarks.items() if applies]


def _interval(values: np.ndarray) -> tuple[float, float, float]:
    """The first value, with a normal interval from the spread of the resamples that follow it.

    Resampling adds noise, which draws a rank statistic toward 0, so percentiles would be biased.
    """
    others = values[1:][np.isfinite(values[1:])]
    reach = special.ndtri(0.975) * others.std(ddof=1) if len(others) > 1 else np.nan
    return values[0], values[0] - reach, values[0] + reach


def formatted(scores: pd.DataFrame) -> list[list[str]]:
    """A header and a row for each measure, with half of each interval's width."""

    def cell(row: pd.Series, name: str) -> str:
        reach = np.fmax(
            *(abs(row.get(f"{name}_{end}", np.nan) - row[name]) for end in ("low", "high"))
        )
        places = 0 if name in _COUNTS else 3 if name.startswith("cmi") else 2
        value = "n/a" if np.isnan(row[name]) else f"{row[name]:z.{places}f}"
        return value if np.isnan(reach) else f"{value} ± {reach:.{places}f}"

    shown = [name for name in TITLES if name in scores] or list(filter(_is_score, scores))
    rows = [[str(name), *(cell(row, x) for x in shown)] for name, row in scores.iterrows()]
    return [["measure", *(TITLES.get(name, name) for name in shown)], *rows]


def _is_score(column: Hashable) -> bool:
    return column in _COUNTS or str(column).startswith(tuple(TITLES))


def to_latex(scores: pd.DataFrame) -> str:
    """Writes scores as a LaTeX table.

    Args:
        scores: the frame of `score`, or any of its rows and columns, in the order to print.

    Returns:
        A `tabular` that needs the package booktabs. The measures' names are escaped.

    Raises:
        InputError: if the frame holds no scores.
    """
    columns = list(filter(_is_score, scores)) if isinstance(scores, pd.DataFrame) else []
    if not columns or any(scores[name].dtype.kind not in "iuf" for name in columns):
        raise _checks.InputError(
            "to_latex takes the frame of study.score, and this holds no scores: "
            "write another table with its own to_latex method"
        )
    # As in scores.csv.
    scores = scores.set_index("measure") if "measure" in scores else scores
    header, *rows = formatted(scores)
    return _latex.tabular(header, rows, "l" + "r" * (len(header) - 1))
