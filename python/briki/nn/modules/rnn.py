"""Recurrent layers, and single steps of them."""

from __future__ import annotations

from typing import Any

from briki import _types
from briki._call import call_outputs
from briki._tensor import Tensor
from briki._types import DeviceLike
from briki.errors import ArgumentError, ShapeError, WrongTypeError
from briki.nn.modules._tensors import initialize, new_tensors
from briki.nn.modules.module import Module
from briki.nn.parameter import Parameter
from briki.nn.utils import rnn as packing

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

State = Tensor | tuple[Tensor, Tensor]
_DEFAULTS = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}


def _states(op: str, hx: Any) -> list[Any]:
    """h, and for an LSTM c. Each may be None."""
    if op != "lstm":
        return [hx]
    if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
        raise WrongTypeError(f"lstm: hx must be the pair (h, c), not a {type(hx).__name__}")
    return list(hx or (None, None))


def _checked_nonlinearity(name: str) -> str:
    if name not in ("tanh", "relu"):
        raise ArgumentError(f"nonlinearity must be 'tanh' or 'relu', not {name!r}")
    return name


class _Recurrent(Module):
    _op: str
    _flat_weights_names: tuple[str, ...]
    input_size: int
    hidden_size: int

    def _add_weights(self, suffix: str, device: DeviceLike | None, dtype: _types.dtype | None, **attrs: Any) -> None:
        """The names lose their `suffix`."""
        sizes = {"input_size": self.input_size, "hidden_size": self.hidden_size}
        weights, _ = new_tensors(self, self._op, device, dtype, **sizes, **attrs)
        self._flat_weights_names = tuple(name.removesuffix(suffix) for name in weights)
        for name, weight in zip(self._flat_weights_names, weights.values()):
            setattr(self, name, Parameter(weight))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize(self, self._op, self._flat_weights_names, hidden_size=self.hidden_size)

    def _run(self, input: Tensor, states: list[Any], lengths: Tensor | None, **attrs: Any) -> list[Tensor]:
        weights = [getattr(self, name) for name in self._flat_weights_names]
        nonlinearity = self.nonlinearity if self._op == "rnn" else None
        return call_outputs(
            self._op, 1 + len(states), input, *states, lengths, *weights, nonlinearity=nonlinearity, **attrs
        )

    def extra_repr(self) -> str:
        changed = (
            f"{name}={value}" for name, usual in _DEFAULTS.items() if (value := getattr(self, name, usual)) != usual
        )
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


class RNNBase(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= dropout <= 1:
            raise ArgumentError(f"{self._get_name()}: dropout must be from 0 to 1, not {dropout}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self._add_weights("", device, dtype, **self._form())

    def _form(self) -> dict[str, Any]:
        form = {"num_layers": self.num_layers, "bias": bool(self.bias), "bidirectional": bool(self.bidirectional)}
        return {**form, "proj_size": self.proj_size} if self.proj_size else form

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """Those of each layer and direction."""
        weights = [getattr(self, name) for name in self._flat_weights_names]
        each = len(weights) // (self.num_layers * (2 if self.bidirectional else 1))
        return [weights[start : start + each] for start in range(0, len(weights), each)]

    def flatten_parameters(self) -> None:
        """A hint: the weights need no common block of memory."""

    def forward(self, input: Any, hx: State | None = None) -> tuple[Any, Any]:
        """Takes a tensor or a `PackedSequence`. Gives the same, and the last state."""
        states = _states(self._op, hx)
        settings = {**self._form(), "dropout": self.dropout, "training": bool(self.training)}
        output: Any
        if isinstance(input, packing.PackedSequence):
            padded, lengths = packing.pad_packed_sequence(input)
            output, *last = self._run(padded, states, lengths.to(padded.device), **settings)
            output = packing.pack_like(output, input)
        else:
            output, *last = self._run(input, states, None, batch_first=bool(self.batch_first), **settings)
        return output, tuple(last) if self._op == "lstm" else last[0]


class LSTM(RNNBase):
    _op = "lstm"


class GRU(RNNBase):
    _op = "gru"


class RNN(RNNBase):
    _op = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = _checked_nonlinearity(nonlinearity)


class RNNCellBase(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("_l0", device, dtype, bias=bias)
        for name in () if bias else ("bias_ih", "bias_hh"):
            self.register_parameter(name, None)

    def forward(self, input: Tensor, hx: State | None = None) -> Any:
        """A sequence of one step through one layer."""
        if input.dim() not in (1, 2):
            raise ShapeError(f"{self._get_name()}: input {list(input.shape)} must have 2 axes, or 1 without a batch")
        states = [each if each is None else each.unsqueeze(0) for each in _states(self._op, hx)]
        _, *last = self._run(input.unsqueeze(0), states, None, bias=bool(self.bias))
        return tuple(each.squeeze(0) for each in last) if self._op == "lstm" else last[0].squeeze(0)


class LSTMCell(RNNCellBase):
    _op = "lstm"


class GRUCell(RNNCellBase):
    _op = "gru"


class RNNCell(RNNCellBase):
    _op = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = _checked_nonlinearity(nonlinearity)
