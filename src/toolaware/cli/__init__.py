"""The `toolaware` command. It uses the public API only."""

import sys

from toolaware.errors import ConfigError, needs_extra


def main() -> None:
    try:
        with needs_extra("cli", "The command line"):
            from toolaware.cli.app import app
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    app(prog_name="toolaware")
