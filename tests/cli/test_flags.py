import dataclasses
import importlib
import re
from pathlib import Path

import pytest

from uc_jax import cli, experiments
from uc_jax._options import option
from uc_jax.cli import flags, usage
from uc_jax.cli.dispatch import COMMANDS
from uc_jax.experiments.surrogate.config import MODEL_FIELDS

CONFIGS = Path(__file__).parents[2] / "configs"


def parsed(command, *arguments):
    values = importlib.import_module(f"uc_jax.cli.{command}").define_flags()
    assert flags.parse(values, arguments)
    return values


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    """Runs a command that must be refused, and returns its one line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert cli.main(arguments) != 0
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        assert not (tmp_path / "results").exists()
        return printed.err

    return run


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "no command"),
        ("sweep --widht=3", "Did you mean: width"),
        ("sweep --trials=3", "trials"),
        ("sweep results", "unexpected argument 'results'"),
        ("sweep --sizes 256 512", "unexpected argument '512'"),
        ("sweep --sizes=256;512", "commas"),
        ("sweep --sizes=256,256", "repeats a value"),
        ("sweep --sizes=", "sizes"),
        ("sweep --sizes=2", "leaves one side empty"),
        ("sweep --sizes=1e8", "past the limit"),
        ("sweep --seeds=0", "seeds must"),
        ("sweep --seeds=1.5", "seeds must"),
        ("sweep --seeds=99999", "the number of runs"),
        ("sweep --width=100000 --depth=3", "the number of weights"),
        ("sweep --learning_rate=nan", "learning_rate must"),
        ("sweep --learning_rate=0,2", "not a number"),
        ("sweep --outer_radius=1", "outer_radius must"),
        ("sweep --stopping=never", "validation, margin"),
        ("sweep --optimizer=adam --momentum=0.9", "sgd optimizer only"),
        ("sweep --shard=4/4", "from 0 to 3"),
        ("sweep --shard=1", "i/n"),
        ("sweep --cores=-1", "cores must"),
        ("sweep --out=", "--out is empty"),
        ("sweep --width", "width"),
        ("sweep --strategy=gpu", "auto, single, lanes"),
        ("sweep --coordinator=127.0.0.1:1", "--distributed"),
        ("surrogate --process_id=0", "--coordinator"),
        ("reproduce --shard=2/2", "from 0 to 1"),
        ("certify --prior=free", "data_free, learnt"),
        ("certify --hidden=10,0", "hidden must"),
        ("certify --verify=a --delta=0.5", "--delta has no meaning with --verify"),
        ("certify --verify=nowhere", "no file or folder"),
        ("certify --data=a.npz --m=100", "for the spheres"),
        ("certify --seeds=3", "without --sizes"),
        ("surrogate --sampler=fast", "auto, direct, exact"),
        ("surrogate --learner=svm", "one_step, min_norm, logistic or file.py:name"),
        ("surrogate --noise=missing.py:draw", "cannot import missing.py:draw"),
        ("surrogate --label_noise=1", "label_noise must"),
        ("surrogate --decay=1 --sampler=exact", "only for the paper's law and learner"),
        ("surrogate --learner=min_norm --noise_dims=1e8", "lower m or D"),
        ("reproduce --learner=min_norm", "learner"),
        ("surrogate --trials=1e9", "trials must"),
        ("surrogate --margin_dims=1e12", "10,000,000,000"),
        ("surrogate --margin_dims=1e8 --sampler=direct", "use the exact sampler"),
        ("reproduce --patience=0", "patience must"),
        ("reproduce --flagfile=missing.flags", "missing.flags"),
        ("benchmark --parts=some", "parts must"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(refusal, arguments, cause):
    assert cause in refusal(*arguments.split())


@pytest.mark.parametrize("command", ["reproduce", "surrogate", "sweep", "benchmark"])
@pytest.mark.parametrize("out", ["file", "file/below"])
def test_a_folder_that_cannot_be_written_is_refused(refusal, tmp_path, command, out):
    (tmp_path / "file").touch()
    assert "cannot write to the folder" in refusal(command, f"--out={out}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"--out=runs # mine\n", "comments on lines of their own"),
        (b'--out="runs"\n', "no quotes"),
        (b"--out=runs --seeds=2\n", "one --name=value a line"),
        (b"--seeds 2\n", "one --name=value a line"),
        (b"seeds=2\n", "unexpected argument"),
        ("--seeds=2\n".encode("utf-16"), "UTF-8"),
        ("--seeds=2\n".encode("utf-8-sig"), "byte-order mark"),
    ],
)
def test_a_flagfile_is_never_misread(refusal, tmp_path, content, cause):
    (tmp_path / "my.flags").write_bytes(content)
    assert cause in refusal("sweep", "--flagfile=my.flags")


def test_a_flagfile_as_people_type_it_and_the_last_value_wins(tmp_path):
    path = tmp_path / "my.flags"
    path.write_bytes(b"# mine\r\n\r\n  --sizes=1e3, 256 \r\n--stopping=Margin\r\n--seeds=2\r\n")
    config = flags.build(
        experiments.SweepConfig, parsed("sweep", f"--flagfile={path}", "--seeds=3")
    )
    assert config == experiments.SweepConfig(sizes=(256, 1000), stopping=("margin",), seeds=3)


@pytest.mark.parametrize("config", [experiments.SurrogateConfig, experiments.SweepConfig])
def test_the_paper_flagfile_is_the_defaults(config):
    values = parsed("reproduce", f"--flagfile={CONFIGS}/paper.flags")
    assert flags.build(config, values, without=MODEL_FIELDS) == config()


@pytest.mark.parametrize("name", ["quick", "gpu"])
def test_a_preset_means_the_same_to_each_command(name):
    preset = f"--flagfile={CONFIGS / name}.flags"
    whole = parsed("reproduce", preset).flag_values_dict()
    assert whole != parsed("reproduce").flag_values_dict()
    for command in "surrogate", "sweep":
        part = parsed(command, preset).flag_values_dict()
        assert all(whole[flag] == part[flag] for flag in whole.keys() & part.keys())


def test_an_optional_field_is_none_unless_its_flag_is_given():
    @dataclasses.dataclass
    class Config:
        bits: float | None = option(None, "Bits.")
        points: int | None = option(None, "Points.")

    values = flags.define(Config)
    assert flags.build(Config, values) == Config(None, None)
    assert flags.parse(values, ["--bits=0", "--points=200"])
    assert flags.build(Config, values) == Config(0, 200)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_every_flag_under_exactly_one_heading(command, capsys):
    values = parsed(command)
    sections = usage.sections(command, values)
    assert not sections.get(usage.UNLISTED), "give these flags a heading in cli/usage.py"
    assert sorted(name for names in sections.values() for name in names) == sorted(values)
    assert len(sections["Main flags"]) <= 6
    assert cli.main([command, "--help"]) == 0
    shown = re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert shown == [name for names in sections.values() for name in names]
