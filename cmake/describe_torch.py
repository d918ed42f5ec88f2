"""Prints, as JSON, what the build needs to know of this Python's PyTorch."""

import json
import sys
from pathlib import Path

try:
    import torch

    # Conda's package holds only links to the real files.
    libraries = (Path(torch.__file__).parent / "lib/libtorch_python.so").resolve().parent
    # PyTorch's objects are known only to the pybind11 that it was built with, which a wheel brings.
    headers = Path(torch.__file__).parent / "include"
    if not (headers / "pybind11").is_dir():
        import pybind11

        headers = Path(pybind11.get_include())
except ImportError as error:
    sys.exit(str(error))

description = {
    "torch_version": torch.__version__.split("+")[0],
    "torch_cuda": torch.version.cuda or "",
    "torch_libraries": str(libraries),
    "pybind11_headers": str(headers),
}
print(json.dumps(description))
