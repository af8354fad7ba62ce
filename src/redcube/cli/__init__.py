"""The `redcube` command: dispatch, error messages and exit statuses."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn, TextIO

import tyro

from redcube import get_command_function
from redcube.cli.commands import COMMANDS, Command
from redcube.utils.errors import (
    RedcubeError,
    get_registered,
    name_command_line_options,
    translate_memory_errors,
)
from redcube.utils.launcher import is_rank_zero

RESUME_HINTS = {
    **dict.fromkeys(["train", "pretrain", "gan", "adapt"], "Repeat the command with --resume."),
    **dict.fromkeys(["demo", "generate", "render", "study"], "Repeat the command to resume."),
}
CHECK_FAILED_STATUS = 1
ERROR_STATUS = 2
INTERRUPTED_STATUS = 130


def parse_command(name: str, arguments: Sequence[str]) -> Command:
    command_type = get_registered("command", name, COMMANDS)
    config = (tyro.conf.FlagCreatePairsOff,)
    return tyro.cli(command_type, args=arguments, prog=f"redcube {name}", config=config)


@name_command_line_options()
def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. `arguments` defaults to those of the process."""
    name, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may be cp1252
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's SIGTERM saves a checkpoint, as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run_command(name, options)
    except (RedcubeError, OSError) as error:
        _exit_with_message(str(error), ERROR_STATUS)
    except KeyboardInterrupt:
        message = f"Stopped. {RESUME_HINTS.get(name, '')}".rstrip()
        _exit_with_message(message if is_rank_zero() else "", INTERRUPTED_STATUS)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        _flush_stream(sys.stdout)
        _flush_stream(sys.stderr)


def _run_command(name: str, arguments: Sequence[str]) -> None:
    if name in ("-h", "--help", "--version"):
        with suppress(BrokenPipeError):
            print(version("redcube") if name == "--version" else _format_overview())
        return
    try:
        options = vars(parse_command(name, arguments))
    except BrokenPipeError:  # while printing the help text
        return
    as_json = options.pop("json")
    with translate_memory_errors():
        result = get_command_function(name)(*options.pop("sources", ()), **options)

    from redcube.cli.output import print_result  # imported late, to keep --help fast

    if is_rank_zero():
        print_result(result, as_json=as_json)
    if not getattr(result, "passed", True):
        cause = "a stored answer disagrees" if result.questions else "no question could be checked"
        _exit_with_message(f"The check failed: {cause}.", CHECK_FAILED_STATUS)


def _exit_with_message(message: str, status: int) -> NoReturn:
    if message:
        with suppress(BrokenPipeError):
            print(f"redcube: {message}", file=sys.stderr)
    sys.exit(status)


def _flush_stream(stream: TextIO) -> None:
    """Redirect a closed pipe to the null device, or Python would change the exit status."""
    try:
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _format_overview() -> str:
    lines = (f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items())
    return "\n".join(["usage: redcube COMMAND [--help] ...", "", *lines])
