"""The `tiled-video-vae` command."""

import argparse
import sys
from collections.abc import Sequence

from .commands import check, decode, demo, encode, inspect, plan
from .errors import TiledVAEError

_COMMANDS = {"demo": demo, "encode": encode, "decode": decode, "plan": plan, "inspect": inspect, "check": check}


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog="tiled-video-vae", description="Exact tiled encode and decode for the Wan and LTX video VAEs."
    )
    commands = result.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # No abbreviations: a flag added later would make them ambiguous, and break scripts.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return result


def main(arguments: Sequence[str] | None = None) -> int:
    args = parser().parse_args(arguments)
    try:
        return _COMMANDS[args.command].run(args) or 0
    except TiledVAEError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Cancelled.", file=sys.stderr)
        return 130
