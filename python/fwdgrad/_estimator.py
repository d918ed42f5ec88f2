"""The estimator: a typed front on the library's own."""

import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar, Unpack, overload

import torch

from fwdgrad import _loading, _native
from fwdgrad._closures import Loss, as_objective, graph_required, uncompiled
from fwdgrad._docs import lists_keywords
from fwdgrad._errors import WarnOnce
from fwdgrad._native import Directions, Estimate
from fwdgrad._options import EstimatorOptions, native_options
from fwdgrad._parameters import Parameters, named_tensors

_Result = TypeVar("_Result")


@lists_keywords(_native.EstimatorOptions)
class Estimator:
    """Takes the place of `loss.backward()` in a training loop.

        estimator = fwdgrad.Estimator(model, population=100, seed=7)
        optimizer.zero_grad()
        estimator.backward(lambda: criterion(model(inputs), labels))
        optimizer.step()

    It estimates for those of a module's parameters that require gradients at the time of each
    call. Of a list of tensors it takes those that do, or all if none does. The closure may run
    several times for one estimate, but the module's buffers and attributes advance as in one pass.

    These are its keywords, with their defaults.

    method
        It is one of NAMED_METHODS, such as 'es' or 'fg+learned', whose choices the other keywords
        replace. It also takes the settings sigma, damping and guess_beta.
    """

    def __init__(self, model: Parameters, **options: Unpack[EstimatorOptions]) -> None:
        self._named = named_tensors(model)
        module = model if isinstance(model, torch.nn.Module) else None
        self._module = None if module is None else weakref.ref(module)
        script = module._c if isinstance(module, torch.jit.ScriptModule) else None
        warn = WarnOnce()
        self._model = _native.Model(self._named, self._module, script, warn)
        tensors = [tensor for _, tensor in self._named]
        self._native = _native.Estimator(
            self._model, tensors, self._suited(native_options(tensors, options))
        )
        self._known = {id(tensor) for tensor in tensors}
        self._lock = threading.RLock()
        if not _loading.has_cuda_kernel() and any(tensor.is_cuda for tensor in tensors):
            warn("fwdgrad was built without nvcc, so it draws noise on the CPU, which is slow.")

    def estimate(self, loss: Loss) -> Estimate:
        """Estimates the gradient of `loss()` with this step's directions, and moves on a step.

        Parameters and their `.grad` are left alone. If it raises, the step is not used up.
        """
        return self._call(self._native.estimate, as_objective(loss))

    def backward(self, loss: Loss) -> Estimate:
        """As `estimate`, and adds the result to each parameter's `.grad`, as backprop does."""
        return self._call(self._native.backward, as_objective(loss))

    def ask(self) -> "Candidates":
        """Returns the weights at which this step of ES needs the loss. It changes nothing."""
        return Candidates(self, self._call(self._native.ask))

    def tell(self, candidates: "Candidates", losses: torch.Tensor | Sequence[float]) -> Estimate:
        """Finishes what `ask` began, as `backward` does, from a loss for each candidate in order.

        Give NaN for one that failed.
        """
        if not isinstance(candidates, Candidates):
            raise TypeError("fwdgrad.Estimator.tell: first pass the Candidates that ask returned.")
        if not isinstance(losses, torch.Tensor):
            losses = torch.tensor(losses, dtype=torch.float64)
        return self._call(self._native.tell, candidates._native, losses)

    def add_surrogate(self, gradient: torch.Tensor) -> None:
        """For a `Guide` that is not `from_estimates`: keeps `gradient`, `[..., D]`."""
        self._call(self._native.add_surrogate, gradient)

    def directions(self) -> Directions:
        """Returns the next estimate's directions.

        To keep to them, this step then takes no reduced draw, unless its objective is an Mlp's
        cross_entropy and there is no guess. So ask before the estimate, and not after it.
        """
        return self._call(self._native.directions)

    @property
    def step(self) -> int:
        """The number of estimates made. Set it to repeat a step's directions."""
        return self._native.step

    @step.setter
    def step(self, step: int) -> None:
        self.set_step(step)

    def set_step(self, step: int) -> None:
        """Sets `step`."""
        if not 0 <= operator.index(step) < 2**64:
            raise ValueError(f"fwdgrad.Estimator: step must be from 0 to 2**64 - 1, but is {step}.")
        with self._lock:
            self._native.step = step

    @property
    def options(self) -> Mapping[str, Any]:
        """All of its options, by their keywords. They cannot be changed."""
        return MappingProxyType(self._native.options._asdict())

    def state_dict(self) -> dict[str, Any]:
        """Returns the seed, the step and a copy of what the guess and the noise have learned.

        It has a format version, and `torch.load` takes it with `weights_only=True`.
        """
        with self._lock:
            return self._native.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict`. One for other shapes or other parts is refused."""
        with self._lock:
            self._native.load_state_dict(dict(state))

    def __repr__(self) -> str:
        defaults = _native.EstimatorOptions()._asdict()
        chosen = [f"{k}={v!r}" for k, v in self.options.items() if v != defaults[k]]
        size = sum(tensor.numel() for _, tensor in self._named)
        return f"<Estimator of {', '.join([f'{size:,} values', f'step={self.step}', *chosen])}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("fwdgrad.Estimator cannot be pickled or copied. Save its state_dict().")

    def _suited(self, options: _native.EstimatorOptions) -> _native.EstimatorOptions:
        """An optimiser's own estimator checks and completes its options here."""
        return options

    def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls the library, for one thread at a time, with the module as it now stands."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(function, *arguments)  # type: ignore[no-any-return]
        with self._lock, uncompiled, graph_required:
            module = None if self._module is None else self._module()
            if module is not None:
                self._refuse_replaced_parameters(module)
                self._model.buffers = list(module.buffers())
            return function(*arguments)

    def _refuse_replaced_parameters(self, module: torch.nn.Module) -> None:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and id(parameter) not in self._known:
                raise RuntimeError(
                    f"fwdgrad.Estimator: the module's {name} is new since the estimator was made, "
                    "and would get no gradient. Make a new estimator, as you would an optimiser."
                )


class Candidates(Sequence[list[torch.Tensor]]):
    """The weights from `Estimator.ask`: for each candidate, a tensor for each trainable parameter.

    It holds one copy of the parameters, and makes each candidate on demand. With `Antithetic`,
    candidates 2s and 2s + 1 are x + sigma e_s and x - sigma e_s. Otherwise candidate s is
    x + sigma e_s, and for `OneSided` a last one is x.
    """

    def __init__(self, estimator: Estimator, native: _native.Candidates) -> None:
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

    def dense(self) -> torch.Tensor:
        """Returns them all, a row each: `[N, ..., D]`."""
        return self._native.dense()

    def evaluate(self, index: int, loss: Loss) -> float:
        """Returns `loss()`, called while the parameters themselves hold one candidate.

        They have their own bits back afterwards, also if it raises. All calls share one dropout
        mask, and only the last candidate advances the module's buffers.
        """
        evaluate = self._native.evaluate
        return self._estimator._call(evaluate, self._from_start(index), as_objective(loss))

    def __repr__(self) -> str:
        return f"<{len(self)} Candidates>"

    def _from_start(self, index: int) -> int:
        return index + len(self) if -len(self) <= operator.index(index) < 0 else index


def is_unbiased(**options: Unpack[EstimatorOptions]) -> bool:
    """Returns whether an `Estimator` with these keywords has the gradient as its mean.

    For ES that is as sigma goes to zero. For a noise or rule of your own, it goes by their traits.
    """
    # A named method's step sizes depend on the model, but its bias does not.
    return _native.is_unbiased(native_options([torch.empty(1, 1)], options))
