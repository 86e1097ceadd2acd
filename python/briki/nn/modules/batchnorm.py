"""Normalisation with running statistics."""

from __future__ import annotations

from typing import Any, ClassVar

from briki import _types
from briki._call import call
from briki._functions.factories import zeros
from briki._tensor import Tensor
from briki._types import DeviceLike
from briki.distributed import _whole_world
from briki.errors import ShapeError
from briki.nn.modules._tensors import AFFINE, RUNNING_STATS, add_tensors, initialize
from briki.nn.modules.module import Module

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d", "SyncBatchNorm",
]  # fmt: skip


class _NormBase(Module):
    _ranks: ClassVar[tuple[int, ...]]  # of the input
    _version = 2  # added num_batches_tracked
    _shown = (
        "{num_features}, eps={eps}, momentum={momentum}, affine={affine}, track_running_stats={track_running_stats}"
    )

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        flags = {"affine": affine, "track_running_stats": track_running_stats}
        add_tensors(self, "batch_norm", AFFINE + RUNNING_STATS, device, dtype, num_features=num_features, **flags)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            initialize(self, "batch_norm", RUNNING_STATS)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        initialize(self, "batch_norm", AFFINE)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() not in self._ranks:
            ranks = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ShapeError(
                f"{self._get_name()}: expected {ranks} input (got {input.dim()}D input {list(input.shape)})"
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        count = self._buffers.get("num_batches_tracked")
        if count is not None and (local_metadata.get("version") or 1) < 2:
            count = zeros((), dtype=_types.int64) if count.is_meta else count
            state_dict.setdefault(prefix + "num_batches_tracked", count)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)


class _BatchNorm(_NormBase):
    _op = "batch_norm"

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and not self.track_running_stats:
            mean = variance = count = None
        training, momentum = self.training or mean is None, self.momentum
        tensors = mean, variance, self.weight, self.bias, count if self.training else None
        return call(
            self._op,
            input,
            *tensors,
            training=training,
            momentum=momentum,
            eps=self.eps,
            cumulative=momentum is None,
        )


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        options = {"use_input_stats": self.training or not self.track_running_stats, "momentum": self.momentum or 0.0}
        return call("instance_norm", input, *tensors, **options, eps=self.eps, dims=self._ranks[0] - 1)


class BatchNorm1d(_BatchNorm):
    _ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class SyncBatchNorm(_BatchNorm):
    """Batch norm that trains on the statistics of all ranks' batches together, on any device."""

    _op = "sync_batch_norm"
    _ranks = 2, 3, 4, 5

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: None = None,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        _whole_world(process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        """Replaces each batch norm in `module`, or `module` itself, by one that holds the very same tensors."""
        result = module
        if isinstance(module, _BatchNorm):
            options = module.eps, module.momentum, module.affine, module.track_running_stats
            result = cls(module.num_features, *options, process_group).train(module.training)
            for name in AFFINE + RUNNING_STATS:
                setattr(result, name, getattr(module, name))
        for name, child in list(module._modules.items()):
            if child is not None:
                result.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return result


class InstanceNorm1d(_InstanceNorm):
    _ranks = 2, 3


class InstanceNorm2d(_InstanceNorm):
    _ranks = 3, 4


class InstanceNorm3d(_InstanceNorm):
    _ranks = 4, 5
