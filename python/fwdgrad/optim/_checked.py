"""What all of fwdgrad's optimisers add to their torch.optim base."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from fwdgrad._parameters import Parameters, tensors_of

Groups: TypeAlias = Parameters | Iterable[dict[str, Any]]
"""A module, its tensors, or parameter groups as torch.optim takes them."""

_FORMAT = 1
_IN_GROUP = "fwdgrad"


def groups_of(model: Groups) -> list[Any]:
    """Returns what torch.optim takes."""
    if isinstance(model, torch.nn.Module | torch.Tensor):
        return tensors_of(model)
    return list(model.items() if isinstance(model, dict) else model)


class Checked(torch.optim.Optimizer):
    """An optimiser whose state dict has a format version, and is checked before it is loaded."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, as in torch.optim, unless its options are not valid."""
        self._check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Returns all that a run needs to resume, for `torch.load` with `weights_only=True`."""
        state = super().state_dict()
        own = {"fwdgrad_format": _FORMAT} | self._header() | self._own_state()
        # torch.distributed.checkpoint keeps only "state" and "param_groups", and takes a tuple as
        # one value. The two entries share their tensors, so a file holds those once.
        state["param_groups"][0][_IN_GROUP] = (own,)
        return state | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a `state_dict`. One for another class or other shapes changes nothing."""
        groups = [dict(group) for group in state_dict.get("param_groups", [])]
        (in_group,) = groups[0].pop(_IN_GROUP, ({},)) if groups else ({},)
        state = state_dict if "fwdgrad_format" in state_dict else in_group | state_dict
        self._check_header(state)
        self._load(state | {"param_groups": [self.defaults | group for group in groups]})

    def _own_state(self) -> dict[str, Any]:
        """Returns the entries that this class adds to those of torch.optim."""
        return {}

    def _load(self, state: dict[str, Any]) -> None:
        """Loads a state whose header has been checked."""
        super().load_state_dict(state)

    @property
    def _name(self) -> str:
        """That of the library's class, even for a class that derives from it."""
        ours = next(base for base in type(self).__mro__ if base.__module__.startswith(__package__))
        return f"fwdgrad.optim.{ours.__name__}"

    def _check_options(self, group: dict[str, Any]) -> None:
        for option in ("lr", "weight_decay"):
            if option in self.defaults and not 0 <= group[option] < math.inf:
                raise ValueError(
                    f"{self._name}: {option} must be finite and not negative, but is "
                    f"{group[option]}."
                )

    def _header(self) -> dict[str, Any]:
        shapes = [[list(each.shape) for each in group["params"]] for group in self.param_groups]
        return {"fwdgrad_class": self._name, "fwdgrad_shapes": shapes}

    def _check_header(self, state: dict[str, Any]) -> None:
        if "fwdgrad_format" not in state:
            raise ValueError(f"{self._name}: the state was not saved by one of fwdgrad's classes.")
        if state["fwdgrad_format"] > _FORMAT:
            raise ValueError(
                f"{self._name}: the state has format {state['fwdgrad_format']}, but this fwdgrad "
                f"reads up to {_FORMAT}. Upgrade fwdgrad."
            )
        for key, own in self._header().items():
            if state.get(key) != own:
                what = key.removeprefix("fwdgrad_")
                raise ValueError(
                    f"{self._name}: the state is for the {what} {state.get(key)}, not {own}."
                )
        self._require(state, "state", "param_groups")

    def _require(self, state: dict[str, Any], *keys: str) -> None:
        for key in keys:
            if key not in state:
                raise ValueError(f"{self._name}: the state dict is damaged. It has no {key!r}.")


class Measuring(Checked):
    """An optimiser that measures the loss itself, through a part of the library with a state.

    That part spans all the parameter groups, so none can be added once it exists.
    """

    _part: Any

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raises, because one step spans all the parameters that it was made with."""
        if hasattr(self, "_part"):
            raise ValueError(f"{self._name}: no parameter group can be added after construction.")
        super().add_param_group(param_group)
        # If there is no state, torch.distributed.checkpoint makes some by a step without a closure.
        for parameter in param_group["params"]:
            self.state[parameter] = {}

    def _own_state(self) -> dict[str, Any]:
        return {"fwdgrad_state": self._part.state_dict()}

    def _load(self, state: dict[str, Any]) -> None:
        self._require(state, "fwdgrad_state")
        before = self._part.state_dict()
        self._part.load_state_dict(state["fwdgrad_state"])
        try:
            super()._load(state)
        except BaseException:
            self._part.load_state_dict(before)
            raise

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"{self._name} cannot be pickled or copied. Save its state_dict().")
