"""Each page leads with an answer that its tables support."""

import html
import re

import numpy as np
import pandas as pd
import pytest

from uc_jax import figures, study
from uc_jax.bounds.table import Report, Row


def answer(page):
    box = re.search(r'</h1>\s*<div class="answer">(.*?)</div>', page.read_text(), re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<.*?>", "", box)).split())


@pytest.mark.parametrize(
    ("values", "delta", "expected"),
    [
        ({"holdout": 0.30001, "vc": 0.2}, 0.05, "at most 0.3001, except with probability δ = 0.05"),
        ({"vc": 0.5, "covering": 1.0, "frobenius": np.nan}, 0.05, "at most 0.5, .* δ = 0.1 .vc_"),
        ({"vc": 0.5, "covering": 1.0}, 0.5, "Some certificates are below 1"),
        ({"holdout": 1.0, "vc": 0.5}, 0.05, "Some certificates are below 1"),
        ({"vc": 1.0, "covering": 1.0}, 0.05, "Every certificate is vacuous.* Test points"),
        ({"vc": np.nan}, 0.05, "no certificate"),
    ],
)
def test_the_bounds_page_pays_for_choosing_a_certificate(tmp_path, values, delta, expected):
    rows = [Row(f"{name}_certificate", "certificate", x, delta=delta) for name, x in values.items()]
    rows.append(Row("train_error", "measure", 0.125))
    report = Report(tuple(rows), {"warning": "at chance"}, np.zeros(0), {})
    found = answer(figures.write_bounds_report(report, tmp_path))
    assert re.fullmatch(f"at chance .*{expected}.* 0.125 on the training points.", found)


@pytest.mark.parametrize(
    ("networks", "expected"),
    [
        (12, "good ranks the generalization gaps best, with a granulated τ of 1.00. Next: bad"),
        (3, "No measure could be scored."),
    ],
)
def test_the_study_page_names_the_best_measure(tmp_path, networks, expected):
    gap = np.linspace(0.1, 0.3, networks)
    table = pd.DataFrame({"width": range(networks), "gap": gap, "bad": -gap, "good": gap**2})
    scores = study.evaluate(table, ["width"], "gap", ["bad", "good"])
    assert answer(figures.write_study_report(scores, tmp_path)).startswith(expected)
