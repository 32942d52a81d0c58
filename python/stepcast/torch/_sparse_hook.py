"""The sparse schemes as a communication hook of DistributedDataParallel."""

import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.distributed import GradBucket

import torch
from stepcast.torch._driver import Driver
from stepcast.torch._parameters import Group, Numbers
from stepcast.torch._peers import Peers
from stepcast.torch._sparse import sparse_layout

# From zeros, one such step of SGD leaves the reduced gradient in the weights.
ADD_GRADIENT = Numbers(-1.0, (0.0, 0.0), 0.0, 0.0, False, True, True, False)


class SparseHookState:
    """For `ddp.register_comm_hook(state, sparse_hook)`. `options` are the keys of docs/sparse.md.

    The residuals outlast a change of the loss scale, so give the `grad_scaler` if there is one.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        grad_scaler: GradScaler | None = None,
        timeout: float | timedelta | None = None,
        **options: Any,
    ) -> None:
        layout = sparse_layout(**options, update="sgd")
        self._driver = Driver(Peers(process_group, timeout), layout, reduces_ddp=True)
        weakref.finalize(self, self._driver.close)
        self._scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
        # One for each of the model's parameters, so that residuals stay with theirs when DDP rebuilds its buckets.
        self._sums: dict[int, torch.Tensor] = {}
        self._targets: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._waiting: list[tuple[torch.Tensor, torch.futures.Future[torch.Tensor]]] = []

    def _take(self, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        flat = bucket.buffer()
        for weight, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if id(weight) not in self._sums:
                self._sums[id(weight)] = torch.zeros_like(gradient, dtype=torch.float32)
            self._sums[id(weight)].grad = gradient.float()
            self._targets.append((self._sums[id(weight)], gradient))
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=[flat.device] if flat.is_cuda else None
        )
        self._waiting.append((flat, future))
        if bucket.is_last():
            self._reduce()
        return future

    def _reduce(self) -> None:
        groups: list[Group] = [{"params": list(self._sums.values())}]
        scale = None if self._scaler is None else self._scaler._get_scale_async()
        self._driver.reduce("sparse_hook", groups, scale)
        # NaN where a gradient is not finite, so that the user's optimizer or scaler sees it.
        factor = self._driver.measure_norm() * 0 + 1
        self._driver.update([ADD_GRADIENT], factor)
        factor = factor if scale is None else factor * scale.reshape(())
        for total, gradient in self._targets:
            torch.mul(total, factor, out=gradient)
            total.zero_().grad = None
        for flat, future in self._waiting:
            future.set_result(flat)
        self._targets, self._waiting = [], []


def sparse_hook(state: SparseHookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """All buckets are reduced as one when the last arrives, so the largest gradients are chosen among them all."""
    return state._take(bucket)
