"""The public surface, and the one-way imports."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import uc_jax

ROOT = Path(__file__).parents[1]
# A package imports only from the rows above its own.
ROWS = [
    ["_checks", "_files", "_jax", "_keys", "_latex", "_xp"],
    ["_extras", "_optax", "_tracing"],
    ["_options", "_sharding", "study"],
    ["losses", "storage"],
    ["data", "networks", "flax"],
    ["pretrained", "theory"],
    ["graph", "surrogate", "training"],
    ["measures"],
    ["bounds"],
    ["pac_bayes"],
    ["runs"],
    ["experiments"],
    ["figures", "benchmark", "matplotlib"],
    ["cli", "absl"],
    ["__main__"],
]
ROW_OF = {name: row for row, names in enumerate(ROWS) for name in names}
SUBPACKAGES = [name for name in uc_jax.__all__ if name.islower()]


def imported(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    package = ROOT / "uc_jax"
    for source in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = source.relative_to(package).parts[0].removesuffix(".py")
        for module in imported(source):
            name = module.removeprefix("uc_jax.").partition(".")[0]
            if name in ROW_OF and name != own:
                row = ROW_OF[name] - (not module.startswith("uc_jax"))
                assert row < ROW_OF[own], f"{source} imports {module}"


@pytest.mark.parametrize("package", SUBPACKAGES)
def test_every_public_name_has_a_docstring_and_is_in_the_docs(package):
    module = importlib.import_module(f"uc_jax.{package}")
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for name in module.__all__:
        assert re.search(rf"`({package}\.)?{name}[`(]", docs), name
        if callable(value := getattr(module, name)):
            assert not (inspect.getdoc(value) or name + "(").startswith(name + "("), name


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
@pytest.mark.whole
def test_the_examples_in_the_docs_run_and_the_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("package", SUBPACKAGES)
def test_every_public_function_documents_each_argument_and_its_result(package):
    module = importlib.import_module(f"uc_jax.{package}")
    for name in module.__all__:
        if inspect.isfunction(function := inspect.unwrap(getattr(module, name))):
            doc, signature = inspect.getdoc(function), inspect.signature(function)
            assert "Returns:" in doc or signature.return_annotation is None, name
            for argument in signature.parameters:
                assert re.search(rf"^ +\**{argument}:", doc, re.MULTILINE), f"{name}: {argument}"


@pytest.mark.whole
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_example_scripts_run(script, tmp_path):
    if "torch" in imported(script):
        pytest.importorskip("torch")
    subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", script], cwd=tmp_path, check=True
    )


@pytest.mark.whole
@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        ("--help", "jax numpy"),
        ("surrogate --help", "flax matplotlib uc_jax.training uc_jax.bounds"),
        ("theory --help", "flax matplotlib uc_jax.training uc_jax.bounds"),
        ("sweep --help", "matplotlib uc_jax.pac_bayes uc_jax.study uc_jax.surrogate"),
        ("bounds --help", "matplotlib torch orbax uc_jax.pac_bayes uc_jax.study uc_jax.surrogate"),
    ],
)
def test_a_command_imports_only_what_it_uses(arguments, unused):
    script = "import sys, uc_jax.cli; uc_jax.cli.main(); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script, *arguments.split()], capture_output=True)
    loaded = set(done.stderr.decode().split())
    assert "uc_jax.cli" in loaded
    assert not loaded & set(unused.split())


def test_private_and_experimental_jax_has_one_home():
    users = {
        source.name
        for source in (ROOT / "uc_jax").rglob("*.py")
        if any(name.startswith(("jax._src", "jax.experimental")) for name in imported(source))
    }
    assert users == {"_jax.py"}


@pytest.mark.whole
def test_importing_leaves_jaxs_config_alone():
    script = """if True:
        import jax
        before = dict(jax.config.values)
        from uc_jax import *
        import uc_jax.cli.reproduce
        assert all(jax.config.values[name] == value for name, value in before.items())
        jax.config.update("jax_num_cpu_devices", 3)
        print(jax.device_count("cpu"))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"
