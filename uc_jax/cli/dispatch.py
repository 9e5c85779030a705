"""Runs a command, and turns an error or a signal into one line and an exit status."""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import uc_jax
from uc_jax._checks import first_line, is_out_of_memory

COMMANDS = {
    "bounds": "Computes the measures, terms and certificates of your trained network.",
    "certify": "Trains a network on your data, with a PAC-Bayes limit on its true error.",
    "study": "Trains a grid of networks, and ranks the measures that predict generalization.",
    "reproduce": "Runs the paper's experiments, and reports which claims the numbers support.",
    "surrogate": "Simulates the surrogate linear model: the paper's, or your law and learner.",
    "sweep": "Trains the paper's ReLU network at each sample size and dimension: Figure 4.",
    "theory": "Checks the classical bounds against exact tails and simulated failure rates.",
    "benchmark": "Measures the speed of the fast paths against plain baselines.",
}
# How to resume an interrupted command.
_RESUMING = {
    **dict.fromkeys(
        ("reproduce", "surrogate", "sweep", "study"),
        "finished runs are saved, and the same command goes on",
    ),
    "bounds": "run the command again: a series keeps its finished checkpoints",
    "certify": "the same command goes on from its checkpoint, and saved certificates are whole",
}
_SHOW_CURSOR = "\x1b[?25h\n"
_SPELT = {"γ": "gamma", "δ": "delta", "σ": "sigma", "ε": "epsilon", "√": "sqrt", "−": "-"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `uc-jax` with these arguments, or the process's own, and returns its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    with (
        _stopping_on_signals(name),
        contextlib.redirect_stdout(sys.stdout and _Output(sys.stdout)),
        contextlib.redirect_stderr(sys.stderr and _Output(sys.stderr)),
        _printing_the_data_log(),
    ):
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
        with loading_jax():
            from uc_jax.cli import flags, usage

            command = importlib.import_module(f"uc_jax.cli.{name}")
        values = command.define_flags()
        if flags.parse(values, flags.gathered(rest, "params") if name == "bounds" else rest):
            return command.run(values) or 0
        print(f"usage: {program} [--flag=value ...]\n\n{COMMANDS[name]}\n")
        print(usage.describe(name, values))
    except uc_jax.InputError as error:
        return _refuse(program, str(error), 2)
    except OSError as error:
        return _refuse(program, str(error), 1)
    except Exception as error:
        if is_out_of_memory(error):
            advice = "out of memory: use a smaller batch, network or data set"
            return _refuse(program, f"{advice} ({first_line(error)})", 1)
        if _has_other_hosts():
            traceback.print_exc()
            os._exit(1)
        raise
    return 0


@contextlib.contextmanager
def loading_jax() -> Iterator[None]:
    """Tunes the garbage collector and BLAS for a process that runs one command."""
    # A program that has imported JAX and calls `main` keeps them as they are.
    if "jax" in sys.modules:
        yield
        return
    # OpenBLAS's idle threads spin for 2^this cycles. By default that takes cores from XLA.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # The collector need not search the modules: as they load, later, or at exit.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
        atexit.register(gc.freeze)


class _Output:
    """A stream that a job outlives: it takes any character, and its reader may close the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        lacking = {ord(x): word for x, word in _SPELT.items() if not x.encode(encoding, "ignore")}
        encoded = text.translate(lacking).encode(encoding, "backslashreplace")
        try:
            self._stream.write(encoded.decode(encoding))
            self._stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


@contextlib.contextmanager
def _printing_the_data_log() -> Iterator[None]:
    """Prints what the data readers log: the rows, columns and classes, and what was left out."""
    logger, handler = logging.getLogger("uc_jax.data"), logging.StreamHandler(sys.stdout)
    said: set[str] = set()

    # A command may read its data twice.
    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    handler.addFilter(is_new)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def _stopping_on_signals(name: str) -> Iterator[None]:
    """Exits at SIGINT or SIGTERM, with a line on how to resume.

    The handler exits by itself, because Python discards a KeyboardInterrupt that is raised inside
    a callback of the garbage collector, and JAX installs one.
    """

    def stop(number: int, frame: object) -> None:
        left = _RESUMING.get(name, "run the command again from its start")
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
    if _has_other_hosts():
        os._exit(status)
    return status


def _has_other_hosts() -> bool:
    """A normal exit would wait for them. After `os._exit` they miss a heartbeat, and stop."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
