"""The weights at which one step of ES needs the loss."""

import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

import torch
from torch.utils.hooks import RemovableHandle

from fwdgrad import _native
from fwdgrad._closures import Loss, as_objective, uncompiled
from fwdgrad._errors import HIGHER_ORDER, in_python
from fwdgrad._estimator_base import EstimatorBase
from fwdgrad._parameters import inner_tensors

Losses: TypeAlias = torch.Tensor | Sequence[float]
"""A loss for each candidate, in order."""


def _exempting_called_modules(rows: _native.Rows) -> RemovableHandle:
    """Keeps the tensors of each module that this thread calls from being taken for the batch.

    An estimator that was given a list of tensors knows no frozen weight and no buffer.
    """
    seen: set[int] = set()
    thread = threading.get_ident()

    def exempt(module: torch.nn.Module, _: object) -> None:
        if id(module) not in seen and threading.get_ident() == thread:
            seen.update(map(id, module.modules()))
            for tensor in (*module.parameters(), *module.buffers()):
                for inner in inner_tensors(tensor):
                    rows.exempt(inner)

    return torch.nn.modules.module.register_module_forward_pre_hook(exempt)


@dataclass(frozen=True)
class _Values:
    """Stands in for the library's candidates in a copy, which has no estimator to draw them."""

    tensors: list[torch.Tensor]
    problem_dims: int

    def size(self) -> int:
        return len(self.tensors[0])

    def at(self, index: int) -> list[torch.Tensor]:
        return [each[index].clone() for each in self.tensors]

    def stacked(self) -> list[torch.Tensor]:
        return [each.clone() for each in self.tensors]

    def dense(self) -> torch.Tensor:
        leading = self.tensors[0].shape[: 1 + self.problem_dims]
        return torch.cat([each.reshape(*leading, -1) for each in self.tensors], -1)


class Candidates(Sequence[list[torch.Tensor]]):
    """The weights from `ask`: for each candidate, a tensor for each trainable parameter.

    It holds one copy of the parameters, and makes each candidate on demand. Those of `LeanES` hold
    no copy, and last until its next step. With `Antithetic`, candidates 2s and 2s + 1 are
    x + sigma e_s and x - sigma e_s. Otherwise candidate s is x + sigma e_s, and for `OneSided` a
    last one is x.

    Send a worker process one candidate, or all. A pickled copy holds only their values, so pass
    `tell` the original.
    """

    def __init__(
        self, estimator: EstimatorBase[Any] | None, native: _native.Candidates | _Values
    ) -> None:
        self._estimator = estimator
        self._native = native

    def __len__(self) -> int:
        return self._native.size()

    @overload
    def __getitem__(self, index: int) -> list[torch.Tensor]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[torch.Tensor]]: ...
    def __getitem__(self, index: int | slice) -> list[torch.Tensor] | list[list[torch.Tensor]]:
        if isinstance(index, slice):
            return [self._native.at(each) for each in range(len(self))[index]]
        return self._native.at(self._from_start(index))

    def stacked(self) -> list[torch.Tensor]:
        """Returns them all, as a tensor `[N, ...]` for each trainable parameter."""
        return self._native.stacked()

    def dense(self) -> torch.Tensor:
        """Returns them all, a row each: `[N, ..., D]`."""
        return self._native.dense()

    def evaluate(self, index: int, loss: Loss) -> float:
        """Returns `loss()`, called while the parameters themselves hold one candidate.

        They have their own bits back afterwards, also if it raises. All calls share one dropout
        mask, and only the last candidate advances the module's buffers.
        """
        estimator, native = self._original("evaluate")
        return estimator._call(native.evaluate, self._from_start(index), as_objective(loss))

    @contextmanager
    def by_rows(self, members: Sequence[int] | torch.Tensor) -> Iterator[None]:
        """Inside this context, row i of the batch sees the weights of candidate `members[i]`.

            with candidates.by_rows(range(len(candidates))):
                tokens = model.generate(**prompts)

        The model runs once, on this thread, and no weight matrix is formed. The noise must have a
        `rank`. Nothing is undone: caches and buffers advance, and no graph is recorded.

        The batch is each tensor from outside whose first dimension has as many entries as
        `members`. Its rows are followed through the model's operators. If they cannot be traced to
        a layer, or the model reads a matrix other than as a layer's weight, this raises and names
        the parameter.
        """
        estimator, native = self._original("by_rows")
        indices = [self._from_start(operator.index(member)) for member in members]
        rows = estimator._call(_native.Rows, native, indices)
        with uncompiled, rows, _exempting_called_modules(rows):
            try:
                yield
            except ValueError as error:
                if str(error).startswith("fwdgrad::"):
                    error.args = (in_python(str(error)),)
                raise
            except NotImplementedError as error:
                if not (found := HIGHER_ORDER.search(str(error))):
                    raise
                raise ValueError(
                    f"fwdgrad.Candidates.by_rows: the model calls {found[1]}, a higher-order "
                    "operator, through which rows cannot be followed."
                ) from error

    def __repr__(self) -> str:
        return f"<{len(self)} Candidates>"

    def __reduce__(self) -> tuple[type, tuple[None, object]]:
        if self._estimator is None:
            return Candidates, (None, self._native)
        return Candidates, (None, _Values(self.stacked(), self._estimator.options["problem_dims"]))

    def _original(self, method: str) -> tuple[EstimatorBase[Any], _native.Candidates]:
        if self._estimator is None or isinstance(self._native, _Values):
            raise ValueError(
                f"fwdgrad.Candidates.{method}: a copy holds only values, and knows no parameters. "
                "Copy a candidate's tensors into this process's own."
            )
        return self._estimator, self._native

    def _from_start(self, index: int) -> int:
        return index + len(self) if -len(self) <= operator.index(index) < 0 else index


def told(
    caller: str, candidates: Candidates, losses: Losses
) -> tuple[_native.Candidates, torch.Tensor]:
    """Checks the arguments of a `tell`, and returns them as the library takes them."""
    if not isinstance(candidates, Candidates):
        raise TypeError(f"{caller}.tell: first pass the Candidates that ask returned.")
    if isinstance(candidates._native, _Values):
        raise ValueError(f"{caller}.tell: these Candidates are a copy. Pass those from ask.")
    if not isinstance(losses, torch.Tensor):
        # A pool's map returns an iterator.
        listed = losses if hasattr(losses, "__len__") else list(losses)
        if any(loss is None for loss in listed):
            raise TypeError(f"{caller}.tell: a loss is None. Give NaN for one that failed.")
        losses = torch.tensor(listed, dtype=torch.float64)
    return candidates._native, losses
