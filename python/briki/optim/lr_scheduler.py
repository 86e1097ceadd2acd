"""Learning-rate schedules."""

from __future__ import annotations

import bisect
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from typing import Any, SupportsFloat

from briki._call import new_attrs
from briki._library import checked
from briki.errors import ArgumentError, Unsupported, WrongTypeError
from briki.optim.optimizer import Optimizer

__all__ = [
    "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR",
    "MultiStepLR", "OneCycleLR", "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip

_rate = checked("bk_schedule_rate", c_char_p, c_void_p, c_int64, c_double, c_double, POINTER(c_double))


def for_each_group(optimizer: Optimizer, name: str, value: float | Sequence[float]) -> list[float]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise ArgumentError(f"{name} has {len(values)} values for {count} groups")
    return values


def known_strategy(strategy: str) -> str:
    if strategy not in ("cos", "linear"):
        raise ArgumentError(f"anneal_strategy is {strategy!r}, but must be 'cos' or 'linear'")
    return strategy


def annealed(strategy: str, start: float, end: float, progress: float) -> float:
    return end + (start - end) * ((1 + math.cos(math.pi * progress)) / 2 if strategy == "cos" else 1 - progress)


class LRScheduler:
    """Sets each group's rate to what `get_lr`, which a subclass supplies, gives for `last_epoch`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise WrongTypeError(f"{type(optimizer).__name__} is not an Optimizer")
        for index, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise ArgumentError(f"group {index} has no initial_lr to resume from. Load the optimizer's state first")
        self.optimizer = optimizer
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Goes to the next epoch, or jumps to `epoch`, whose rates then follow from the initial ones where they can."""
        before, self.last_epoch = self.last_epoch, self.last_epoch + 1 if epoch is None else epoch
        self._step_count += 1
        rates = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        try:
            for group, rate in zip(self.optimizer.param_groups, rates(), strict=False):
                group["lr"] = rate
        except Exception:
            self.last_epoch = before
            self._step_count -= 1
            raise
        self._last_lr: list[float] = [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)


_LRScheduler = LRScheduler  # the name by which most scripts derive their own


class _Chainable(LRScheduler):
    """Changes the rate in force, so that several can act on one optimizer."""

    def _rates(self, kind: str, **attrs: Any) -> list[float]:
        rates, rate, handle = [], c_double(), new_attrs(**attrs)
        for index, group in enumerate(self.optimizer.param_groups):
            initial = self.base_lrs[index] if index < len(self.base_lrs) else group["lr"]
            _rate(kind.encode(), handle, self.last_epoch, initial, group["lr"], rate)
            rates.append(rate.value)
        return rates

    def _gradual_rates(self, kind: str, **attrs: Any) -> list[float]:
        """As in PyTorch, a schedule that moves in every epoch makes no move when `last_epoch` resumes it."""
        if self.last_epoch and self._is_initial:
            return [group["lr"] for group in self.optimizer.param_groups]
        return self._rates(kind, **attrs)


class StepLR(_Chainable):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._rates("step", step_size=self.step_size, gamma=self.gamma)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma ** (self.last_epoch // self.step_size) for base in self.base_lrs]


class MultiStepLR(_Chainable):
    """Multiplies the rate by `gamma` at each of the milestones."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        reached = [self.last_epoch] * self.milestones.get(self.last_epoch, 0)  # an attribute holds only a few
        return self._rates("multi_step", milestones=reached or None, gamma=self.gamma)

    def _get_closed_form_lr(self) -> list[float]:
        passed = sum(count for milestone, count in self.milestones.items() if milestone <= self.last_epoch)
        return [base * self.gamma**passed for base in self.base_lrs]


class ExponentialLR(_Chainable):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._gradual_rates("exponential", gamma=self.gamma)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma**self.last_epoch for base in self.base_lrs]


class CosineAnnealingLR(_Chainable):
    """Lowers the rate to `eta_min` along half a cosine of `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._gradual_rates("cosine", T_max=self.T_max, eta_min=self.eta_min)

    def _get_closed_form_lr(self) -> list[float]:
        return [annealed("cos", base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class LinearLR(_Chainable):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        factors = {"start_factor": self.start_factor, "end_factor": self.end_factor}
        return self._gradual_rates("linear", total_iters=self.total_iters, **factors)

    def _get_closed_form_lr(self) -> list[float]:
        progress = min(self.last_epoch / self.total_iters, 1)
        return [base * annealed("linear", self.start_factor, self.end_factor, progress) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosines down to `eta_min`. The first takes `T_0` epochs, and each next one `T_mult` times as many."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not all(isinstance(each, int) and each > 0 for each in (T_0, T_mult)):
            raise ArgumentError(f"T_0 and T_mult are {T_0} and {T_mult}, but must be whole and positive")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i: int = T_0
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [annealed("cos", base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: Any = None) -> None:
        """`epoch` may be a fraction, for a step after each batch."""
        if epoch is None:
            self.T_cur += 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        elif not 0 <= epoch < math.inf:
            raise ArgumentError(f"the epoch is {epoch}, but counts from 0")
        else:
            self.T_cur, self.T_i = epoch % self.T_0 if self.T_mult == 1 else epoch, self.T_0
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        super().step(None if epoch is None else math.floor(epoch))


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and lowers it to far below its start, batch by batch. Momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        factors: list[Any] = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        if not all(isinstance(each, int) and each > 0 for each in factors):
            raise ArgumentError("give total_steps, or epochs and steps_per_epoch, as positive whole numbers")
        if not 0 <= pct_start <= 1:
            raise ArgumentError(f"pct_start is {pct_start}, but must be between 0 and 1")
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ArgumentError("cycle_momentum needs an optimizer with momentum or betas")
        self.total_steps, self._anneal_func_type = math.prod(factors), known_strategy(anneal_strategy)
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in optimizer.defaults

        # Each turn is a step, and the keys of a group's rate and momentum there.
        peak, start = pct_start * self.total_steps - 1, ("initial_lr", "max_momentum")
        back = [(2 * peak, *start)] if three_phase else []
        turns = [
            (0, *start),
            (peak, "max_lr", "base_momentum"),
            *back,
            (self.total_steps - 1, "min_lr", "max_momentum"),
        ]
        self._schedule_phases: list[dict[str, Any]] = [
            {"end_step": b[0], "start_lr": a[1], "end_lr": b[1], "start_momentum": a[2], "end_momentum": b[2]}
            for a, b in itertools.pairwise(turns)
        ]
        momenta = {"base_momentum": base_momentum, "max_momentum": max_momentum} if cycle_momentum else {}
        given = {name: for_each_group(optimizer, name, each) for name, each in {"max_lr": max_lr, **momenta}.items()}
        for index, group in enumerate(optimizer.param_groups if last_epoch == -1 else []):
            group.update({name: values[index] for name, values in given.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ArgumentError(f"step {self.last_epoch} is past the schedule's {self.total_steps} steps")
        ends = [0, *(phase["end_step"] for phase in self._schedule_phases)]
        index = sum(self.last_epoch > end for end in ends[1:-1])
        phase, length = self._schedule_phases[index], ends[index + 1] - ends[index]
        progress = (self.last_epoch - ends[index]) / length if length else 1

        def value(group: dict[str, Any], name: str) -> float:
            return annealed(
                self._anneal_func_type, group[phase[f"start_{name}"]], group[phase[f"end_{name}"]], progress
            )

        for group in self.optimizer.param_groups if self.cycle_momentum else []:
            momentum = value(group, "momentum")
            group.update({"betas": (momentum, *group["betas"][1:])} if self.use_beta1 else {"momentum": momentum})
        return [value(group, "lr") for group in self.optimizer.param_groups]


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(epoch)`, with one function for all groups or one for each."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        count = len(optimizer.param_groups)
        self.lr_lambdas = [lr_lambda] * count if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != count:
            raise ArgumentError(f"there are {len(self.lr_lambdas)} functions for {count} groups")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """Holds the attributes of callable objects, but no functions."""
        states = [None if inspect.isroutine(each) else dict(getattr(each, "__dict__", {})) for each in self.lr_lambdas]
        return {**super().state_dict(), "lr_lambdas": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for function, state in zip(self.lr_lambdas, state_dict.get("lr_lambdas", ()), strict=False):
            if state:
                vars(function).update(state)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})


class SequentialLR(LRScheduler):
    """Runs schedules in turn, such as a warm-up and a decay. At each milestone the next starts from its own epoch 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ArgumentError(f"{len(schedulers)} schedules need one milestone fewer, not {len(milestones)}")
        if any(each.optimizer is not optimizer or isinstance(each, ReduceLROnPlateau) for each in schedulers):
            raise ArgumentError("each schedule must be of this optimizer, and none a ReduceLROnPlateau")
        if last_epoch != -1:
            raise Unsupported("last_epoch: resume a SequentialLR with load_state_dict")
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        current = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            # Past a milestone, a script's own schedule goes on from the rate in force, unless it has a closed form.
            if not self.last_epoch or isinstance(current, _Chainable) or hasattr(current, "_get_closed_form_lr"):
                for group, rate in zip(self.optimizer.param_groups, current.base_lrs, strict=False):
                    group["lr"] = rate if self.last_epoch else group["initial_lr"]  # which a later OneCycleLR sets
            current.last_epoch, current._step_count = -1, 0
        if isinstance(current, CosineAnnealingWarmRestarts) and self.last_epoch in self._milestones:
            current.step(0)  # it keeps a count of its own
        else:
            current.step()
        return current.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for scheduler, state in list(zip(self._schedulers, state_dict["_schedulers"], strict=True)):
            scheduler.load_state_dict(state)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once the value given to `step` has not improved for over `patience` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ArgumentError(f"mode is min or max and threshold_mode rel or abs, not {mode} and {threshold_mode}")
        if not 0 <= factor < 1:
            raise ArgumentError(f"factor is {factor}, but must be at least 0 and below 1")
        self.min_lrs = for_each_group(optimizer, "min_lr", min_lr)
        self.optimizer, self.mode, self.factor, self.patience, self.eps = optimizer, mode, factor, patience, eps
        self.threshold, self.threshold_mode, self.cooldown = threshold, threshold_mode, cooldown
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = [group["lr"] for group in optimizer.param_groups]

    def _improves(self, value: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value > bar if self.mode == "max" else value < bar

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        value, groups = float(metrics), list(zip(self.optimizer.param_groups, self.min_lrs, strict=True))
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group, lowest in groups:
                if group["lr"] - (rate := max(group["lr"] * self.factor, lowest)) > self.eps:
                    group["lr"] = rate
        self._last_lr = [group["lr"] for group, _ in groups]
