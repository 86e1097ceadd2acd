"""The base of all optimizers, a user's own too."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from briki._tensor import Tensor
from briki.errors import ArgumentError, WrongTypeError

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class Optimizer:
    """Holds groups of parameters with their hyperparameters. A subclass supplies `step`."""

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise WrongTypeError("an optimizer takes an iterable of tensors or of dicts, not one tensor")
        listed: list[Any] = list(params)
        if not listed:
            raise ArgumentError("optimizer got an empty parameter list")
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self._state: dict[Tensor, Any] = defaultdict(dict)
        for group in listed if isinstance(listed[0], dict) else [{"params": listed}]:
            self.add_param_group(group)

    @property
    def state(self) -> Mapping[Tensor, Any]:
        """Each parameter's state, by name."""
        return self._state

    def _parameters(self) -> list[Tensor]:
        return [each for group in self.param_groups for each in group["params"]]

    def _completed(self, group: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(group, dict) or "params" not in group:
            raise WrongTypeError('a parameter group is a dict with the key "params"')
        given = group["params"]
        if isinstance(given, set):
            raise WrongTypeError("parameters must be in a list, since a set's order changes from run to run")
        listed = [given] if isinstance(given, Tensor) else list(given)
        group = {**group, "params": [each[1] if isinstance(each, tuple) else each for each in listed]}
        if listed and all(isinstance(each, tuple) for each in listed):
            group["param_names"] = [name for name, _ in listed]
        for each in group["params"]:
            if not isinstance(each, Tensor):
                raise WrongTypeError(f"an optimizer can only update tensors, not {type(each).__name__}")
        return group | {name: value for name, value in self.defaults.items() if name not in group}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        completed = self._completed(param_group)
        param_group.update(completed)  # the group stays the script's own dictionary
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif (grad := parameter.grad) is not None:
                parameter.grad = grad.detach().zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's layout. The tensors are the optimizer's own, not copies."""
        positions = {id(each): position for position, each in enumerate(self._parameters())}
        return {
            "state": {positions[id(each)]: dict(own) for each, own in self.state.items() if own},
            "param_groups": [
                {**group, "params": [positions[id(each)] for each in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved = state_dict["param_groups"]
        sizes, own_sizes = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if sizes != own_sizes:
            raise ArgumentError(f"the state's groups have {sizes} parameters, but the optimizer's have {own_sizes}")
        positions = {key: at for at, key in enumerate(key for group in saved for key in group["params"])}
        if strays := [key for key in state_dict["state"] if key not in positions]:
            raise ArgumentError(f"the state has entries for {strays}, which are in none of its groups")
        kept = {*self.defaults, "params", "param_names"}  # what was added later goes, such as initial_lr
        groups = [
            {name: own[name] for name in own if name in kept} | copy.deepcopy(dict(group)) | {"params": own["params"]}
            for own, group in zip(self.param_groups, saved, strict=True)
        ]
        self._load({positions[key]: own for key, own in state_dict["state"].items()}, groups)
        for own, group in zip(self.param_groups, groups, strict=True):
            dict.clear(own)
            dict.update(own, group)

    def _load(self, state: dict[int, dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        parameters = self._parameters()
        self._state = defaultdict(dict)
        for position, own in state.items():
            model = parameters[position]
            for name, value in own.items():
                if isinstance(value, Tensor) and name != "step":
                    dtype = model.dtype if value.dtype.is_floating_point else value.dtype
                    self._state[model][name] = value.to(device=model.device, dtype=dtype, copy=True)
                else:
                    self._state[model][name] = copy.deepcopy(value)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {index}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])
