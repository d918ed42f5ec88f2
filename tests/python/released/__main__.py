"""Writes all stored Python files to the folder that the command line names."""

import sys
from pathlib import Path

from released import finetuning, state_dicts, steps

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for module in (state_dicts, steps, finetuning):
        module.write(folder)
