"""Runs the command, or says what to install for it."""

import sys

if __name__ == "__main__":
    try:
        from fwdgrad.finetune._command import main
    except ModuleNotFoundError as error:
        sys.exit(f"fwdgrad.finetune: {error}. Install fwdgrad with its extra, [transformers].")
    sys.exit(main())
