"""The `longshore` command."""

import signal
import sys

from longshore import _native

__all__: list[str] = []


def main() -> int:
    """Runs the command line, and returns its exit status."""
    # Python's handler would only note Ctrl-C, and the command never returns to Python to look.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["longshore", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
