"""What each command does with an `--out` that is not empty."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, cli, experiments, figures
from uc_jax.cli import certify
from uc_jax.storage.ownership import RECORD

SMALL = {"steps": 20, "batch_size": 8, "draws": 500, "candidates": 2, "hidden": 0}
CERTIFY = " ".join(["certify", *(f"--{name}={value}" for name, value in SMALL.items())])
SWEEP = "--input_dims=2 --sizes=50 --seeds=1 --width=4 --test_size=100 --max_epochs=20"
SURROGATE = (
    "--trials=4 --repeats=1 --fixed_m=10 --fixed_noise_dim=100 --sample_sizes=10 "
    "--noise_dims=100 --margin_dims=100 --noise_ratios=3"
)
TABLE = "study --hyperparameters=width --gap=gap --table="


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for name in "a", "b":
        x = generator.normal(size=(200, 2))
        np.savez(f"{name}.npz", x=x, y=x[:, 0] > 0)
    np.savez("weights.npz", **{"Dense_0/kernel": np.eye(2), "Dense_0/bias": np.zeros(2)})
    gap, norm = generator.random((2, 24))
    table = pd.DataFrame({"width": np.arange(24) % 3, "gap": gap, "norm": norm})
    table.to_csv("networks.csv", index=False)


def run(line):
    return cli.main(line.split())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_refused(line, cause, capsys):
    before = contents(".")
    capsys.readouterr()
    assert run(line) == 2
    said = capsys.readouterr().err
    assert re.fullmatch(rf"[^\n]*{cause}[^\n]*another folder\n", said), said
    assert contents(".") == before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("reproduce", "claims.json"),
        ("reproduce", "figure1.pdf"),
        ("surrogate", "surrogate.csv"),
        ("sweep --shard=0/2", "figure4.png"),
        ("sweep --vary=width=4,8", "width=8/figure4.png"),
        ("theory", "coverage.csv"),
        ("bounds --data=a.npz --params=weights.npz --mlp=relu", "report.html"),
        ("certify", "history.csv"),
        ("certify", "split.npz"),
        ("certify --sizes=50", "sweep.csv"),
        ("certify --sizes=50", "runs/certify/m50_seed0/prior.npz"),
        ("study", "study.csv"),
        (f"{TABLE}networks.csv", "against_gap_7.png"),
        ("benchmark", "benchmark.json"),
    ],
)
def test_a_users_file_is_refused_before_any_work(line, name, capsys, compilations):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    assert_refused(f"{line} --out=out", name, capsys)
    assert not compilations


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: experiments.run_certify(experiments.CertifyConfig(), "."), "history.csv"),
        (lambda: experiments.run_sweep(experiments.SweepConfig(), "."), "sweep.csv"),
        (lambda: experiments.run_surrogate(experiments.SurrogateConfig(), "."), "surrogate.csv"),
        (lambda: experiments.run_theory(experiments.TheoryConfig(), "."), "tails.csv"),
        (lambda: figures.draw_surrogate(None, "."), "figure2.png"),
        (lambda: figures.write_theory_report(None, "."), "chain.pdf"),
        (lambda: figures.write_bounds_report(None, "."), "bounds.tex"),
        (lambda: figures.write_certify_report(None, "."), "report.html"),
    ],
)
def test_the_functions_refuse_it_too(call, name):
    Path(name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not from uc-jax"):
        call()


@pytest.mark.whole
@pytest.mark.parametrize(
    "line",
    [
        f"reproduce {SWEEP} {SURROGATE}",
        "theory --trials=100 --sizes=10,20 --n=10",
        "bounds --data=a.npz --params=weights.npz --mlp=relu --noflatness",
        f"{CERTIFY} --data=a.npz",
        f"{CERTIFY} --input_dim=2 --sizes=50 --hidden=4",
        "study --data=a.npz --widths=4,8 --depths=2 --learning_rates=0.03 --sizes=64 --seeds=4 "
        "--test_fraction=0.2 --measures=parameter_norm",
    ],
    ids=["reproduce", "theory", "bounds", "certify", "curve", "study"],
)
def test_a_command_knows_each_of_its_files_with_its_record_and_without(line, capsys):
    line += " --out=out"
    assert run(line) == 0
    written = [x for x in Path("out").glob("[!.]*.*") if x.name != "uc_jax.json"]
    assert len(written) > 3
    for has_record in True, False:
        if not has_record:
            Path("out", RECORD).unlink()
        for path in written:
            ours = path.read_bytes()
            path.write_text("mine")
            assert_refused(line, path.name, capsys)
            path.write_bytes(ours)
    Path("out/notes.txt").write_text("mine")
    assert run(line) == 0
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.whole
def test_a_certificate_is_replaced_only_for_the_same_data(capsys):
    assert run(f"{CERTIFY} --data=a.npz --out=out") == 0
    for other in "--data=b.npz", "--input_dim=2 --m=200":
        assert_refused(f"{CERTIFY} {other} --out=out", r"other data \(a.npz\)", capsys)
    assert_refused("theory --out=out", "from uc-jax certify", capsys)
    shutil.move("a.npz", "out/moved.npz")
    assert run(f"{CERTIFY} --data=out/moved.npz --delta=0.01 --out=out") == 0
    assert experiments.load_certificate("out").config.delta == 0.01

    spheres = experiments.run_certify(experiments.CertifyConfig(**SMALL, input_dim=2, m=200), "s")
    with pytest.raises(InputError, match="other data"):
        figures.write_certify_report(spheres, "out")
    for other in "--input_dim=3", "--m=201", "--seed=1", "--root_seed=1":
        assert_refused(f"{CERTIFY} --input_dim=2 --m=200 {other} --out=s", "other data", capsys)


@pytest.mark.whole
def test_each_data_set_finds_its_own_default_folder_though_another_job_ends_first(
    capsys, monkeypatch
):
    make = certify.certify_files

    def overtaken(*arguments):
        stored = make(*arguments)
        monkeypatch.setattr(certify, "certify_files", make)
        assert run(f"{CERTIFY} --data=a.npz") == 0
        return stored

    monkeypatch.setattr(certify, "certify_files", overtaken)
    for _ in range(2):
        assert run(f"{CERTIFY} --data=b.npz") == 0
        assert capsys.readouterr().out.count("Writing to results-certify-2, since") == 1
    found = {x.name: experiments.load_certificate(x).config.data for x in Path().glob("results*")}
    assert found == {"results-certify": "a.npz", "results-certify-2": "b.npz"}


@pytest.mark.whole
def test_shards_and_commands_share_the_free_name(capsys):
    Path("results").mkdir()
    Path("results/sweep.csv").write_text("mine")
    for line in "sweep --shard=0/2", "sweep --shard=1/2", "sweep", f"reproduce {SURROGATE}":
        capsys.readouterr()
        assert run(f"{line} {SWEEP}") == 0
        said = capsys.readouterr()
        assert said.out.startswith("Writing to results-2")
        assert ("sweep: 0 to run" in said.err) == ("shard" not in line)
    assert run(f"surrogate {SURROGATE} --out=results-2") == 0
    assert contents("results") == {Path("results/sweep.csv"): b"mine"}


@pytest.mark.whole
def test_a_study_does_not_replace_the_table_that_it_reads(capsys):
    assert run(f"{TABLE}networks.csv") == 0
    Path("link.csv").symlink_to("results-study/scores.csv")
    assert_refused(f"{TABLE}link.csv --out=results-study", "scores.csv is an input", capsys)
