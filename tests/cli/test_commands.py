import html.parser
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from uc_jax import cli
from uc_jax.cli.dispatch import COMMANDS
from uc_jax.experiments.surrogate.config import MODEL_FIELDS

ROOT = Path(__file__).parents[2]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


@pytest.mark.whole
def test_reproduce_writes_the_figures_claims_and_report(
    sweep, surrogate_results, results_folder, as_flags, tmp_path, capsys
):
    out = shutil.copytree(results_folder, tmp_path / "my results")
    linear = as_flags(surrogate_results.config)
    flags = as_flags(sweep.config) + [x for x in linear if x[2:].split("=")[0] not in MODEL_FIELDS]
    assert cli.main(["reproduce", f"--out={out}", *flags]) == 0
    printed = capsys.readouterr()
    assert "sweep: 0 to run, 8 already done" in printed.err
    for name in "figure1", "figure2", "figure3", "figure4", "uniform_gap", "training_curves":
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    claims = json.loads((out / "claims.json").read_text())
    text = (out / "report.html").read_text()
    tags = Page(text).tags
    assert len(claims) == 10
    assert f"Of 10 claims, {sum(claim['verdict'] == 'holds' for claim in claims)} hold" in text
    for claim in claims:
        assert list(claim) == ["id", "statement", "verdict", "evidence"]
        assert claim["evidence"]["rule"]
        cell = tags[tags.index(("tr", {"id": claim["id"]})) + 1]
        assert cell == ("td", {"class": claim["verdict"]})
        assert [claim["id"], claim["verdict"]] in [r.split()[:2] for r in printed.out.splitlines()]
    links = [value for _, found in tags for key, value in found.items() if key in ("src", "href")]
    assert [link[:22] for link in links] == ["data:image/png;base64,"] * 7
    for recorded in jax.__version__, "2 × cpu", "<th>width</th><td>32</td>":
        assert recorded in text


def test_a_shard_says_how_to_finish(sweep, as_flags, tmp_path, capsys):
    assert cli.main(["sweep", *as_flags(sweep.config), f"--out={tmp_path}", "--shard=8/9"]) == 0
    assert "without --shard" in capsys.readouterr().out


def test_reproduce_refuses_the_sweeps_folder_before_the_surrogate_runs(
    sweep, as_flags, tmp_path, capsys
):
    cli.main(["sweep", *as_flags(sweep.config), f"--out={tmp_path}", "--shard=8/9"])
    assert cli.main(["reproduce", f"--out={tmp_path}"]) == 2
    assert "width=32, not 1000" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_a_script(command, capsys):
    assert cli.main([command, "--help"]) == 0
    assert "--out=" in capsys.readouterr().out
    assert f'main(["{command}", ' in (ROOT / "scripts" / f"{command}.py").read_text()


@pytest.mark.whole
def test_the_module_is_the_command():
    done = subprocess.run([sys.executable, "-m", "uc_jax", "swep"], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("uc-jax: unknown command 'swep'")
