"""Persistent ES: a typed front on the library's own, whose states may be nested."""

import numbers
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, Unpack

import torch
from torch.utils import _pytree as pytree

from fwdgrad import _native
from fwdgrad._candidates import Candidates, Losses, told
from fwdgrad._estimator_base import EstimatorBase
from fwdgrad._native import Estimate
from fwdgrad._options import EstimatorOptions, native_options, with_es_probe
from fwdgrad._parameters import Parameters

UnrollState: TypeAlias = Any
"""A tensor, or tuples, lists and dicts of tensors. It keeps its form, shapes and dtypes."""
UnrollVariant: TypeAlias = Literal["noise_reuse", "persistent", "truncated"]
"""Which noise a pair runs with, and which its difference of losses multiplies."""

_NAME = "fwdgrad.PersistentES"


class _States:
    """Knows how the states start, and how they are nested."""

    def __init__(self, start: UnrollState | Callable[[], UnrollState]) -> None:
        self._start = start if callable(start) else lambda: start
        example = self._start()
        self._spec = pytree.tree_structure(example)
        self._outline = pytree.tree_map(lambda _: "tensor", example)
        tensors = [] if start is None else self.flat(example, "start")
        kinds = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors]
        self.description = repr(pytree.tree_unflatten(kinds, self._spec) if kinds else None)
        self.devices = [tensor.device for tensor in tensors]

    def first(self) -> list[torch.Tensor]:
        return self.flat(self._start(), "start")

    def nested(self, tensors: list[torch.Tensor]) -> UnrollState:
        return pytree.tree_unflatten(tensors, self._spec)

    def flat(self, state: UnrollState, source: str) -> list[torch.Tensor]:
        try:
            # This also takes a dict whose keys are in another order.
            tensors: list[Any] = self._spec.flatten_up_to(state)
        except ValueError as error:
            raise ValueError(
                f"{_NAME}: the state must keep the form {self._outline}, but {source} gave "
                f"another. {error}"
            ) from None
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(
                    f"{_NAME}: the state must be made of tensors in the form {self._outline}, but "
                    f"{source} gave {type(tensor).__name__} in place of one."
                )
        return tensors


class PersistentES(EstimatorBase[_native.PersistentES]):
    """ES for an unrolled problem, in place of truncated backprop.

        es = fwdgrad.PersistentES(model, windows=20, start=torch.zeros(8), population=50, sigma=0.1)
        optimizer.zero_grad()
        es.backward(lambda state: run_one_window(model, state))  # It returns (state, loss).
        optimizer.step()

    Each member keeps its own state from window to window, so an update after every window sees
    effects across the whole episode, in memory that does not grow with it. While the parameters
    stay fixed, the sum of an episode's estimates is unbiased for the gradient of its smoothed loss;
    with staggering, from the second episode on. A pair in which a loss is not finite is left out,
    and starts a new episode.

    windows
        It is the number of windows in an episode, or None if episodes never end.
    start
        It is the state in which an episode starts, or a function that returns one and may be
        random. That is called once here, and then once for each pair that restarts. Leave it out
        if a simulator holds the states.
    variant
        With 'noise_reuse', one draw serves a pair's whole episode, which usually has the least
        variance. With 'persistent', each window has a new draw, and its losses multiply the sum of
        the draws so far. 'truncated' misses every effect on later windows, and is biased.
    staggered
        It cuts the pairs' first episodes short, so that from then on they are spread evenly over
        the windows.

    Of `Estimator`'s keywords, `population` counts the antithetic pairs. It also takes `sigma`, the
    seed, any distribution and rank or a `ScaledNoise`, and a rule that reads slopes and losses.
    """

    _name = _NAME

    def __init__(
        self,
        model: Parameters,
        *,
        windows: int | None,
        start: UnrollState | Callable[[], UnrollState] = None,
        variant: UnrollVariant = "noise_reuse",
        staggered: bool = True,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        super().__init__(model)
        if not isinstance(windows, numbers.Integral | None) or not isinstance(staggered, bool):
            raise TypeError(
                f"{_NAME}: windows must be an int or None, and staggered a bool, but they are "
                f"{windows!r} and {staggered!r}."
            )
        if windows is not None and abs(windows) >= 2**63:
            raise ValueError(
                f"{_NAME}: windows must be from 1 to 2**63 - 1, but is {windows}. For episodes "
                "that never end, pass None."
            )
        self._states = _States(start)
        self._first_device = self._tensors[0].device
        # Python could not free a module whose own method the library held as the start.
        states = weakref.proxy(self._states)
        self._native = _native.PersistentES(
            self._model,
            self._tensors,
            native_options(self._tensors, with_es_probe(options)),
            windows,
            None if start is None else lambda: states.first(),
            variant,
            staggered,
        )

    def backward(
        self, unroll: Callable[[UnrollState], tuple[UnrollState, torch.Tensor | float]]
    ) -> Estimate:
        """Runs one window for every member, in batches, and adds the estimate to each `.grad`.

        `unroll` takes one member's state, and returns its next state and the window's loss. All
        members share the random numbers that it draws. If it raises, the step is not used up.
        """

        def on_tensors(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], object]:
            result = unroll(self._states.nested(tensors))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"{_NAME}: the window must return the pair (state, loss).")
            return self._states.flat(result[0], "the window"), result[1]

        return self._call(self._native.backward, on_tensors)

    def ask(self) -> Candidates:
        """Returns this window's weights. Candidate i belongs to the same member in every window."""
        return Candidates(self, self._call(self._native.ask))

    def restarts(self) -> torch.Tensor:
        """Returns whether each candidate begins an episode with this window: bool `[N]`.

        Both members of a pair, 2s and 2s + 1, must then be given the same state.
        """
        return self._call(self._native.restarts)

    def restart(self, members: torch.Tensor | Sequence[bool]) -> None:
        """Makes the pairs of some members, bool `[N]`, begin an episode with the next window.

        That lasts until the pair's next regular start. Do not call it between `ask` and `tell`.
        """
        self._call(self._native.restart, torch.as_tensor(members))

    def states(self) -> UnrollState:
        """With a `start`: returns the states in which the candidates begin this window, stacked."""
        return self._states.nested(self._call(self._native.states))

    def tell(self, candidates: Candidates, losses: Losses, states: UnrollState = None) -> Estimate:
        """Finishes what `ask` began, as `backward` does, from each candidate's loss in the window.

        With a `start`, it also takes the states in which they ended it, stacked.
        """
        tensors = [] if states is None else self._states.flat(states, "tell")
        return self._call(self._native.tell, *told(_NAME, candidates, losses), tensors)

    def state_dict(self) -> dict[str, Any]:
        """Returns the seed, the step, and a copy of each member's noise and state."""
        return super().state_dict() | {"nesting": self._states.description}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict`. One for other states, shapes or pairs is refused."""
        own = self._states.description
        if (saved := state.get("nesting", own)) != own:
            raise ValueError(f"{_NAME}: the saved states are {saved}, but these are {own}.")
        super().load_state_dict(self._with_states_moved(state))

    @property
    def step(self) -> int:
        """The number of windows run."""
        return self._native.step

    def _with_states_moved(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Moves saved states to the devices of `start`, as another device may have saved them."""
        if not isinstance(state.get("states"), dict):
            return state
        saved = dict(state["states"])
        for index, device in enumerate(self._states.devices):
            if isinstance(tensor := saved.get(key := f"state{index}"), torch.Tensor):
                # A state that began beside the parameters follows them if the model has moved.
                saved[key] = tensor.to(
                    self._tensors[0].device if device == self._first_device else device
                )
        return {**state, "states": saved}
