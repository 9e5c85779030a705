"""Picks the command, and turns a refusal into one line and an exit status."""

import contextlib
import importlib
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

import uc_jax
from uc_jax._checks import first_line
from uc_jax.cli import streams

COMMANDS = {
    "reproduce": "Runs the paper's experiments, and reports which claims the numbers support.",
    "surrogate": "Simulates the surrogate linear model: Figures 1 to 3 and the uniform gap.",
    "sweep": "Trains the ReLU network over sample sizes, dimensions and rules: Figure 4.",
    "theory": "Sets the classical bounds against exact tails and simulated failure rates.",
    "bounds": "Gives measures, terms and certificates of your own network and data.",
    "certify": "Trains a PAC-Bayes posterior, and gives a certificate that is not vacuous.",
    "study": "Trains a grid of networks, and ranks the measures that predict generalization.",
    "benchmark": "Measures the speed of the fast paths against plain baselines.",
}
# What an interrupted command leaves.
_LEFT = {
    **dict.fromkeys(
        ("reproduce", "surrogate", "sweep", "study"),
        "finished runs are saved, and the same command goes on",
    ),
    "certify": "the same command goes on from its checkpoint, and saved certificates are whole",
}
_SHOW_CURSOR = "\x1b[?25h\n"


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `uc-jax` with these arguments, or the process's own, and returns its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    with _stopping_on_signals(name), streams.tolerant_streams(), streams.saying_what_is_read():
        return _run(name, rest)


def _run(name: str, rest: Sequence[str]) -> int:
    if name in ("-h", "--help", "help"):
        commands = "\n".join(f"  {command:10} {summary}" for command, summary in COMMANDS.items())
        print(f"usage: uc-jax COMMAND [--flag=value ...]\n\n{commands}\n")
        print("`uc-jax COMMAND --help` lists a command's flags.")
        return 0
    if name == "--version":
        print(f"uc-jax {uc_jax.__version__}")
        return 0
    if name not in COMMANDS:
        problem = f"unknown command {name!r}" if name else "no command given"
        return _refuse("uc-jax", f"{problem}: choose from {', '.join(COMMANDS)}", 2)

    program = f"uc-jax {name}"
    try:
        # JAX loads only now, so that the lines above answer at once.
        flags = importlib.import_module("uc_jax.cli.flags")
        command = importlib.import_module(f"uc_jax.cli.{name}")
        values = command.define_flags()
        if flags.parse(values, rest):
            return command.run(values) or 0
        print(f"usage: {program} [--flag=value ...]\n\n{COMMANDS[name]}\n")
        print(flags.describe(values))
    except uc_jax.InputError as error:
        return _refuse(program, str(error), 2)
    except OSError as error:
        return _refuse(program, str(error), 1)
    except Exception as error:
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of mem", str(error)):
            advice = "out of memory: use a smaller batch, network or data set"
            return _refuse(program, f"{advice} ({first_line(error)})", 1)
        if _has_other_hosts():
            traceback.print_exc()
            os._exit(1)
        raise
    return 0


@contextlib.contextmanager
def _stopping_on_signals(name: str) -> Iterator[None]:
    """Exits from the handler: a KeyboardInterrupt is lost if it lands in a collector's callback."""

    def stop(number: int, frame: object) -> None:
        left = _LEFT.get(name, "run the command again from its start")
        try:
            # The interrupted code may be inside a print, or may have hidden the cursor.
            start = _SHOW_CURSOR if os.isatty(2) else ""
            os.write(2, f"{start}uc-jax {name}: interrupted: {left}\n".encode())
        finally:
            # A normal exit would wait for the runs in flight. Files are written atomically.
            os._exit(128 + number)

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                # A shell's background job ignores SIGINT, and goes on doing so.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    undo.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _refuse(program: str, message: str, status: int) -> int:
    print(f"{program}: {' '.join(message.split())}", file=sys.stderr, flush=True)
    if status and _has_other_hosts():
        os._exit(status)
    return status


def _has_other_hosts() -> bool:
    """A normal exit would wait for them. Silence stops them, and they say why."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
