"""Errors and warnings, in Python's own words. The extension module calls these functions."""

import dis
import inspect
import re
import warnings
from types import FrameType, TracebackType

import torch


class FallbackWarning(UserWarning):
    """An estimator took a slower or noisier way than its options ask for. The result is valid."""


class RankFailure(RuntimeError):
    """Raised on the ranks that were waiting for one that failed. It gives that rank's message."""


# Where the library's messages name a C++ thing that Python spells otherwise.
_SPELLINGS = {
    "set `batched` false": "pass batched=False",
    "Set `batched` false": "Pass batched=False",
    "finished() is true": "finished is True",
    "mlp->": "mlp.",
    "item() or InferenceMode": "item(), torch.no_grad() or InferenceMode",
    "InferenceMode": "torch.inference_mode()",
    "NoGradGuard": "torch.no_grad()",
    "torch::AutoGradMode": "torch.enable_grad()",
    "torch::jit::Module": "torch.jit.ScriptModule",
    "torch::jit::setGraphExecutorOptimize(false)": "torch._C._set_graph_executor_optimize(False)",
    "LibTorch": "PyTorch",
    "or kRange": "or 'range'",
}
_KEYWORDS = {
    "Backend": "backend",
    "Distribution": "distribution",
    "LearnedForm": "form",
    "Perturb": "perturb",
    "SyntheticFeatures": "features",
}
_ENUM = re.compile(rf"\b(?:(?:fwdgrad::)?({'|'.join(_KEYWORDS)})::)?k([A-Z][a-z]+)\b")
_SCOPED = re.compile(r"\b(?:fwdgrad|torch|nn|Objective)(?:::\w+)+")
HIGHER_ORDER = re.compile(r"could not find kernel for HigherOrderOperator (\w+)")


def in_python(message: str) -> str:
    """Returns one of the library's messages with Python's names in it."""
    for cpp, python in _SPELLINGS.items():
        message = message.replace(cpp, python)
    message = _ENUM.sub(
        lambda enum: (f"{_KEYWORDS[enum[1]]}=" if enum[1] else "") + repr(enum[2].lower()), message
    )
    return _SCOPED.sub(lambda name: name[0].replace("::", "."), message)


def _in_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("fwdgrad", "torch")


def _raised_by_library(trace: TracebackType | None) -> bool:
    """Returns False if the trace ends at a `raise` statement outside PyTorch and fwdgrad."""
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None:
        return True
    frame = trace.tb_frame
    return frame.f_code.co_code[trace.tb_lasti] != dis.opmap["RAISE_VARARGS"] or _in_library(frame)


def classify(error: BaseException, trace: TracebackType | None) -> str:
    """Says what an exception from a closure stands for in C++, or "own" for the user's own.

    An error that the library threw inside an operator also gets Python's wording here.
    """
    if not isinstance(error, RuntimeError | ValueError) or not _raised_by_library(trace):
        return "own"
    message = str(error)
    operator = HIGHER_ORDER.search(message)
    if operator and operator[1] == "custom_function_call":
        # Only a batched pass makes a higher-order operator of it, so a loop works.
        error.args = ("the loss calls an autograd.Function",)
        return "operator"
    if operator:
        error.args = (
            f"fwdgrad.Estimator: the loss calls torch.{operator[1]}, a higher-order operator, "
            "which cannot be probed. Write it with Python's own control flow, or torch.where.",
        )
        return "refusal"
    if message.startswith("fwdgrad"):
        error.args = (in_python(message),)
    if isinstance(error, ValueError):
        return "bad_value"
    if isinstance(error, torch.OutOfMemoryError):
        return "out_of_memory"
    if isinstance(error, NotImplementedError):
        return "not_implemented"
    return "refusal" if message.startswith("fwdgrad::") else "operator"


class WarnOnce:
    """Gives each kind of `FallbackWarning` once, at the user's own line."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        """The message's first sentence is its kind."""
        kind = message.partition(". ")[0]
        if kind in self._given:
            return
        self._given.add(kind)
        level = 1
        frame = inspect.currentframe()
        while frame and _in_library(frame):
            level, frame = level + 1, frame.f_back
        warnings.warn(in_python(message), FallbackWarning, stacklevel=level)
