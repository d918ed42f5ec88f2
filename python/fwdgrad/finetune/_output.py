"""The command's messages."""

import os
import sys

from tqdm import tqdm  # type: ignore[import-untyped]


def say(line: str) -> None:
    """Prints a line. A closed terminal or pipe loses the line, and not the run."""
    try:
        tqdm.write(line)
        sys.stdout.flush()
    except OSError:
        # Python's own last flush would fail too, and change the exit status.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
