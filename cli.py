"""The `tiled-video-vae` command."""

import _thread
import argparse
import io
import json
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress

from .commands import check, decode, demo, encode, inspect, plan
from .errors import TiledVAEError, TiledVAEWarning
from .notices import Audience

_COMMANDS = {"demo": demo, "encode": encode, "decode": decode, "plan": plan, "inspect": inspect, "check": check}
_JSON_HELP = "Print the result, the plan's figures and the warnings as one JSON object. All else goes to stderr."
_VERSION = "2.0.0"  # as in pyproject.toml, which an installed package lacks
_FATAL_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")  # by name, because no system has all four


def parser() -> argparse.ArgumentParser:
    """Build the parser, with a subcommand for each module in `_COMMANDS`. A module's docstring is its help text."""
    result = argparse.ArgumentParser(
        prog="tiled-video-vae", description="Exact tiled encode and decode for the Wan and LTX video VAEs."
    )
    result.add_argument("--version", action="version", version=f"%(prog)s {_VERSION}")
    commands = result.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # Abbreviations are off, because a flag added later would make them ambiguous, and break scripts.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help=_JSON_HELP)
    return result


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status: 0, or 1 if it failed, or 128 + the signal that stopped it."""
    for output in sys.stdout, sys.stderr:
        if isinstance(output, io.TextIOWrapper):
            output.reconfigure(errors="backslashreplace")  # a console may lack the letters of a file's name
    args = parser().parse_args(arguments)
    messages = sys.stderr if args.json else sys.stdout
    try:
        with _stopping_cleanly(), warnings.catch_warnings(), redirect_stdout(messages):
            warnings.simplefilter("ignore", TiledVAEWarning)  # they are printed with the plan
            result = _COMMANDS[args.command].run(args)
    except TiledVAEError as error:
        message = error.text(Audience.COMMAND_LINE)
        print(f"error: {message}", file=sys.stderr)
        result = {"ok": False, "error": message, "error_class": type(error).__name__}
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # the terminal has hung up
            print("Cancelled.", file=sys.stderr)
        signal_number = stop.args[0] if stop.args else signal.SIGINT
        return 128 + int(signal_number)
    if result is None:  # another rank reports
        return 0
    result = {"ok": True, "warnings": []} | result
    if args.json:
        print(_strict_json(result))
    return 0 if result["ok"] else 1


def _strict_json(value: object) -> str:
    """Return indented JSON with null in place of NaN and infinity, which JSON does not have."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2)


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Make the signals that would end the process on the spot act like Ctrl-C, so that it cleans up.

    A signal that is ignored, as under nohup, stays ignored.
    """
    numbers = []
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        fatal = [number for number in signal.Signals if number.name in _FATAL_SIGNALS]
        numbers = [number for number in fatal if signal.getsignal(number) == signal.SIG_DFL]

    def stop(number: int, _: object) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)  # a second one must not break off the cleaning up
        raise KeyboardInterrupt(number)

    def stop_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised inside a finaliser, so send that signal again a moment later."""
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            previous_hook(lost)
            return
        for each in numbers:
            signal.signal(each, stop)
        threading.Timer(0.01, _thread.interrupt_main, lost.exc_value.args).start()

    previous_hook = sys.unraisablehook
    with ExitStack() as stack:
        stack.callback(setattr, sys, "unraisablehook", previous_hook)
        sys.unraisablehook = stop_again
        for number in numbers:
            previous_handler = signal.signal(number, stop)
            stack.callback(signal.signal, number, previous_handler)
        yield
