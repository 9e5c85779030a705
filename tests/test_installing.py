"""What the `make` targets and the docs tell pip to install."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import uc_jax

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def requirements(lines):
    """By name, with those of the package's own extras that they name."""
    found = {x.name: x for x in map(Requirement, lines)}
    for extra in found.pop("uc_jax", Requirement("uc_jax")).extras:
        found |= requirements(EXTRAS[extra])
    return found


@pytest.mark.parametrize(
    ("target", "added"),
    [
        ("reproduce", set()),
        ("quick", set()),
        ("benchmark", set()),
        ("reproduce EXTRAS=cuda", {"jax"}),
        ("test", {"pytest", "torch"}),
        ("lint", {"ruff", "torch"}),
        ("docs", {"sphinx"}),
    ],
)
def test_a_target_adds_only_what_it_needs(target, added, tmp_path):
    command = ["make", "--dry-run", "EXTRAS=", *target.split(), f"VENV={tmp_path}"]
    plan = subprocess.check_output(command, cwd=ROOT, text=True)
    (extras,) = re.findall(r'pip install .* "\.(.*)"', plan)
    names = {name for x in re.findall(r"\w+", extras) for name in requirements(EXTRAS[x])}
    assert names & {"jax", "pytest", "ruff", "sphinx", "torch"} == added


def test_the_requirements_exclude_what_does_not_work_together():
    jax = requirements(PROJECT["dependencies"])["jax"]
    assert "0.12.2" not in jax.specifier
    # PyTorch 2.10 is its last release whose build on PyPI has the cuDNN of CUDA 12.
    assert "2.10.0" not in requirements(EXTRAS["torch"])["torch"].specifier
    assert not [name for name in EXTRAS if "cuda12" in str(EXTRAS[name])]
    assert not re.search("pip install.*[=<>]=", (ROOT / ".ci/run").read_text())


def test_no_text_sends_pip_to_pypi_for_the_package():
    texts = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("uc_jax/**/*.py")]
    assert not [x for x in texts if re.search(r"pip install\W+(?<!/)uc.jax", x.read_text())]


def test_the_citation_has_the_packages_version():
    assert f"\nversion: {uc_jax.__version__}\n" in (ROOT / "CITATION.cff").read_text()
