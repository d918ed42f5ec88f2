"""What the fronts on the library's estimators share: the model, the lock and the saved state."""

import numbers
import threading
import weakref
from collections.abc import Callable, Mapping, Sized
from types import MappingProxyType
from typing import Any, Generic, NoReturn, TypeVar

import torch

from fwdgrad import _loading, _native
from fwdgrad._closures import graph_required, uncompiled
from fwdgrad._errors import WarnOnce
from fwdgrad._parameters import Parameters, named_tensors

_Native = TypeVar("_Native", _native.Estimator, _native.PersistentES)
_Result = TypeVar("_Result")


class EstimatorBase(Generic[_Native]):
    """The base of `Estimator` and `PersistentES`, whose constructors set `_native`."""

    _native: _Native
    _name: str

    def __init__(self, model: Parameters) -> None:
        named = named_tensors(model)
        module = model if isinstance(model, torch.nn.Module) else None
        self._module = None if module is None else weakref.ref(module)
        script = module._c if isinstance(module, torch.jit.ScriptModule) else None
        warn = WarnOnce()
        self._model = _native.Model(named, self._module, script, warn)
        self._tensors = [tensor for _, tensor in named]
        self._known = {id(tensor) for tensor in self._tensors}
        self._lock = threading.RLock()
        if not _loading.has_cuda_kernel() and any(tensor.is_cuda for tensor in self._tensors):
            warn("fwdgrad was built without nvcc, so it draws noise on the CPU, which is slow.")

    @property
    def sigma(self) -> float:
        """The probe's sigma, or 0 for `Dual`. It may be set between steps, and is then saved.

        If none was given, it is 0.001 until the first step has measured one, which is saved too.
        """
        return self._native.sigma

    @sigma.setter
    def sigma(self, sigma: float) -> None:
        if not isinstance(sigma, numbers.Real) and not (torch.is_tensor(sigma) and not sigma.dim()):
            raise TypeError(
                f"{self._name}: sigma must be a number, but is {type(sigma).__name__}. For one for "
                "each tensor or weight, pass noise=fwdgrad.ScaledNoise(scales)."
            )
        with self._lock:
            self._native.sigma = float(sigma)

    @property
    def options(self) -> Mapping[str, Any]:
        """All of its options, by their keywords. They cannot be changed."""
        return MappingProxyType(self._native.options._asdict())

    def state_dict(self) -> dict[str, Any]:
        """Returns the seed, the step and a copy of all else that changes from step to step.

        It has a format version, and `torch.load` takes it with `weights_only=True`.
        """
        with self._lock:
            return self._native.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict`. One for other shapes or other parts is refused."""
        with self._lock:
            self._native.load_state_dict(dict(state))

    def __repr__(self) -> str:
        defaults = _native.EstimatorOptions(probe=_native.Dual())._asdict()
        chosen: list[str] = [f"{k}={v!r}" for k, v in self.options.items() if v != defaults[k]]
        size = sum(tensor.numel() for tensor in self._tensors)
        facts = ", ".join([f"{size:,} values", f"step={self._native.step}", *chosen])
        return f"<{self._name.removeprefix('fwdgrad.')} of {facts}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._name} cannot be pickled or copied. Save its state_dict().")

    def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls the library, for one thread at a time, with the module as it now stands."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(function, *arguments)  # type: ignore[no-any-return]
        with self._lock, uncompiled, graph_required:
            module = None if self._module is None else self._module()
            if module is not None:
                self._follow(module)
            return function(*arguments)

    def _follow(self, module: torch.nn.Module) -> None:
        """Notes the module's buffers and mode, in one walk, and refuses a replaced parameter."""
        buffers, mode = {}, []
        for path, part in module.named_modules():
            hooks: tuple[Sized, ...] = (
                part._forward_hooks,
                part._backward_pre_hooks,
                part._backward_hooks,
            )
            mode.append((part.training, *map(len, hooks)))
            buffers.update({id(each): each for each in part._buffers.values() if each is not None})
            for name, each in part._parameters.items():
                if each is not None and each.requires_grad and id(each) not in self._known:
                    raise RuntimeError(
                        f"{self._name}: the module's {f'{path}.{name}'.lstrip('.')} is new since "
                        "the estimator was made, and would get no gradient. Make a new estimator, "
                        "as you would an optimiser."
                    )
        self._model.buffers, self._model.mode = list(buffers.values()), hash(tuple(mode))
