"""Importing this loads PyTorch, and checks that the extension module was built for it."""

import json
import warnings
from pathlib import Path

import torch

_REBUILD = "pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir"
_FACTS = Path(__file__).with_name("build.json")

if not _FACTS.is_file():
    raise ImportError(
        f"fwdgrad: {_FACTS.parent} holds the source, with no compiled library. Install it with "
        "`pip install --no-build-isolation`, and import it from another folder."
    )
_BUILD = json.loads(_FACTS.read_text(encoding="utf-8"))


def _release(version: str, cuda: str | None) -> str:
    """Names all that the compiled code depends on. Only the CUDA kernel ties it to a CUDA."""
    name = "PyTorch " + version.split("+")[0]
    if not _BUILD["cuda"]:
        return name
    return f"{name} with CUDA {cuda.split('.')[0]}" if cuda else f"{name} without CUDA"


def _check_build() -> None:
    built = _release(_BUILD["torch"], _BUILD["cuda"])
    installed = _release(torch.__version__, torch.version.cuda)
    if built != installed:
        raise ImportError(
            f"fwdgrad was built for {built}, but this is {installed}. Build it again with "
            f"`{_REBUILD}` and its folder or URL."
        )
    if not _BUILD["highway"]:
        warnings.warn(
            "fwdgrad was built without Highway, so it has no SIMD kernels, and is many times "
            "slower on a CPU. Install libhwy-dev with apt, or libhwy from conda-forge. Then build "
            f"fwdgrad again with `{_REBUILD}` and its folder or URL.",
            stacklevel=2,
        )


def has_cuda_kernel() -> bool:
    """Returns whether noise for a GPU is drawn on that GPU."""
    return bool(_BUILD["cuda"])


_check_build()
