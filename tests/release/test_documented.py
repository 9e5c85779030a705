"""A program that follows the last release's docs keeps working, or has an upgrade step."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import pandas as pd
import pytest

from uc_jax.cli import flags

ROOT, LAST = Path(__file__).parents[2], Path(__file__).parent / "9b2fc1f"
DOCUMENTED = json.loads((LAST / "documented.json").read_text())


def upgraded(changelog):
    """The names and flags in backticks under the newest heading "Upgrading"."""
    section = re.split(r"\n#+ ", changelog.partition("# Upgrading\n")[2])[0]
    return set(re.findall(r"`([-\w.]+)", section))


UPGRADED = upgraded((ROOT / "CHANGELOG.md").read_text())


def flags_of(command):
    return importlib.import_module(f"uc_jax.cli.{command}").define_flags()


def test_every_documented_call_works(record):
    broken = {x.partition("(")[0] for x in DOCUMENTED["calls"] if not record.is_possible(x)}
    assert not broken - UPGRADED


@pytest.mark.parametrize(
    "call", ["bounds.gone", "bounds.report(apply_fn, gone=)", "bounds.layer_norms(a, b, c)"]
)
def test_a_call_that_does_not_work_is_seen(record, call):
    assert not record.is_possible(call)


def test_only_the_newest_upgrade_steps_excuse_a_break():
    changelog = "## 2\n- `a`\n### Upgrading\n- `b.c(x)`: use `--d=1`\n## 1\n### Upgrading\n- `e`"
    assert upgraded(changelog) == {"b.c", "--d"}


@pytest.mark.parametrize("command", DOCUMENTED["flags"])
def test_every_documented_flag_has_its_default(command):
    values, then = flags_of(command), DOCUMENTED["flags"][command]
    changed = (x for x in then if x not in values or values[x].serialize() != then[x])
    assert not {f"--{name}" for name in changed} - UPGRADED


def test_every_documented_command_line_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    for command, *arguments in map(str.split, DOCUMENTED["commands"]):
        values = flags_of(command)
        gone = {name for name in UPGRADED if name.removeprefix("--") not in [*values, "flagfile"]}
        assert flags.parse(values, [x for x in arguments if x.partition("=")[0] not in gone])


@pytest.mark.whole
def test_every_documented_program_runs(record, tmp_path):
    """The tests of today's docs run those that have not changed."""
    today = record.programs(ROOT)
    (tmp_path / "models").symlink_to(ROOT / "examples/models")
    for name, lines in DOCUMENTED["programs"].items():
        if lines != today.get(name, "").splitlines():
            (script := tmp_path / f"program_{Path(name).stem}.py").write_text("\n".join(lines))
            done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True)
            assert not done.returncode, f"{name}: {done.stderr.decode()}"


def test_every_row_of_a_report_keeps_its_name_kind_and_values(record):
    index = ["network", "name"]
    then = pd.read_csv(LAST / "reports.csv", dtype={"vacuous": "boolean"}).set_index(index)
    now = record.reports().set_index(index)
    # A network that is read more fully later may gain values.
    kept = then["value"].notna()
    assert then.index.isin(now.index).all()
    # A small margin is a difference of float32 logits, which a GPU rounds in another way.
    close = {"rtol": 2e-5, "atol": 1e-8 if jax.default_backend() == "cpu" else 1e-6}
    pd.testing.assert_frame_equal(now.loc[then.index[kept], then.columns], then[kept], **close)
