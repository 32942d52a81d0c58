"""Watches a pass on the meta device: its kernels, its memory, and the values that follow from its inputs alone."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

import torch
from stepcast._capture_kernels import Kernel, has_unknown_arithmetic, kernels_of, only_allocates, tensors_in
from torch import Tensor

_LARGEST_KNOWN_BYTES = 16 << 20
_SHAPED_BY_LATER_ARGUMENTS = ("index", "masked_select", "_ctc_loss")
_META = torch.device("meta")
_CPU = torch.device("cpu")


@dataclasses.dataclass(eq=False)
class Allocation:
    """The storage behind some meta tensors."""

    bytes: int
    is_weight_or_gradient: bool = False  # The simulator counts those itself.
    first_use: int | None = None  # How many kernels came before the first that reads it.
    values: torch.UntypedStorage | None = None  # On the CPU, where they depend on no weight.


class Recorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees every operator below autograd. Models branch on their masks and lengths, so it also computes those."""

    def __init__(self, *, has_master_weights: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[Kernel] = []
        self.unpriced: set[str] = set()
        self._has_master_weights = has_master_weights
        self._live: dict[int, Allocation] = {}
        self._changes: list[tuple[Allocation, int]] = []

    def allocation_of(self, tensor: Tensor) -> Allocation:
        """Follows the meta tensor's storage from now until it is freed."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._live:
            allocation = self._live[id(storage)] = Allocation(storage.nbytes())
            self._changes.append((allocation, allocation.bytes))
            weakref.finalize(storage, self._free, id(storage))
        return self._live[id(storage)]

    def stand_in(self, tensor: Tensor, *, keeps_values: bool = True) -> Tensor:
        """A new meta tensor of the same shape and layout."""
        twin = torch.empty_like(tensor, device=_META, requires_grad=False)
        self.allocation_of(twin)
        if keeps_values and not tensor.is_meta:
            self._remember(twin, tensor.detach())
        return twin

    def held_bytes(self) -> int:
        """What is allocated now, without weights and gradients."""
        return sum(allocation.bytes for allocation in list(self._live.values()) if not allocation.is_weight_or_gradient)

    def peak_bytes(self, also: Collection[Allocation] = ()) -> int:
        """The most that it has been, with these gradients counted too."""
        changes = (change for one, change in list(self._changes) if one in also or not one.is_weight_or_gradient)
        return max(itertools.accumulate(changes, initial=0))

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        if any(isinstance(tensor, torch.nn.Parameter) and not tensor.is_meta for tensor in inputs):
            raise ValueError("the pass uses a parameter that is not the model's; put it in the module that you capture")
        if kwargs.get("device") != _META and not any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        if func._schema.is_mutable and isinstance(args[0], Tensor) and not args[0].is_meta:
            return self._on_known_values(func, args, kwargs)
        if torch.Tag.data_dependent_output in func.tags or kwargs.get("device") == _CPU:
            return self._on_known_values(func, args, kwargs)
        args, kwargs = tree_map_only(Tensor, self._on_meta, (args, kwargs))
        inputs = tensors_in((args, kwargs))
        result = self._run(func, args, kwargs)
        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        read = [self.allocation_of(tensor) for tensor in inputs if tensor.is_meta]
        written = [self.allocation_of(tensor) for tensor in outputs]
        is_view = torch.Tag.inplace_view in func.tags or (not func._schema.is_mutable and set(written) <= set(read))
        if not is_view:
            self._record(func, args, inputs, result, read)
            self._follow_values(func, args, kwargs, result)
            if self._has_master_weights and func is torch.ops.aten._to_copy.default and read[0].is_weight_or_gradient:
                # Autocast's narrow copy is what a job calls the weight, and the original its master.
                written[0].is_weight_or_gradient = written[0].bytes < read[0].bytes
        return result

    def _record(
        self, func: Any, args: Sequence[Any], inputs: list[Tensor], result: Any, read: list[Allocation]
    ) -> None:
        for allocation in read:
            if allocation.first_use is None:
                allocation.first_use = len(self.kernels)
        name = func.overloadpacket.__name__
        if has_unknown_arithmetic(func.namespace, name):
            self.unpriced.add(f"{func.namespace}::{name}")
        self.kernels += kernels_of(name, args, inputs, result)

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Where the meta device cannot tell the result's shape, the CPU does, with zeros for what does not matter."""
        is_dynamic = torch.Tag.dynamic_output_shape in func.tags
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not is_dynamic and (func._schema.is_mutable or not isinstance(error, NotImplementedError)):
                raise
        if not is_dynamic:
            args, kwargs = tree_map_only(Tensor, self._known_or_zeros, (args, kwargs))
        elif func.overloadpacket.__name__ in _SHAPED_BY_LATER_ARGUMENTS:
            args = (self._known_or_zeros(args[0]), *args[1:])
        real = self._on_known_values(func, args, kwargs)
        return tree_map_only(Tensor, lambda tensor: self.stand_in(tensor, keeps_values=False), real)

    def _known_or_zeros(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_known(tensor) else torch.zeros_like(tensor, device=_CPU)

    def _on_meta(self, tensor: Tensor) -> Tensor:
        """Labels that a loss holds, say. A CPU scalar may stay, as it may beside CUDA tensors."""
        return tensor if tensor.is_meta or tensor.dim() == 0 else self.stand_in(tensor)

    def _is_known(self, tensor: Tensor) -> bool:
        return not tensor.is_meta or self.allocation_of(tensor).values is not None

    def _known(self, argument: object) -> object:
        if isinstance(argument, torch.device):
            return _CPU
        if not isinstance(argument, Tensor) or not argument.is_meta:
            return argument
        values = self.allocation_of(argument).values
        if values is None:
            raise ValueError(
                "the model reads a value that depends on its weights, or on a meta or very large input, and the meta "
                "device has none; give real inputs, or profile a real step and use `stepcast diagnose -o`"
            )
        view = torch.empty(0, dtype=argument.dtype, device=_CPU)
        return view.set_(values, argument.storage_offset(), argument.shape, argument.stride())

    def _on_known_values(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        real_args, real_kwargs = tree_map(self._known, (args, kwargs))
        return func(*real_args, **real_kwargs)

    def _remember(self, twin: Tensor, real: Tensor) -> None:
        allocation = self.allocation_of(twin)
        if allocation.bytes <= _LARGEST_KNOWN_BYTES:
            allocation.values = torch.empty(allocation.bytes, dtype=torch.uint8, device=_CPU).untyped_storage()
            view: Any = self._known(twin)
            view.copy_(real)

    def _follow_values(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        outputs = tensors_in(result)
        if (
            not only_allocates(func.overloadpacket.__name__)
            and all(map(self._is_known, tensors_in((args, kwargs))))
            and all(self.allocation_of(tensor).bytes <= _LARGEST_KNOWN_BYTES for tensor in outputs)
        ):
            # Where the CPU lacks the operator, the values are merely unknown.
            with contextlib.suppress(NotImplementedError):
                real = self._on_known_values(func, args, kwargs)
                if not func._schema.is_mutable:
                    for twin, tensor in zip(outputs, tensors_in(real), strict=True):
                        self._remember(twin, tensor)
                return
        for tensor in outputs:
            self.allocation_of(tensor).values = None

    def _free(self, key: int) -> None:
        allocation = self._live.pop(key)
        allocation.values = None
        self._changes.append((allocation, -allocation.bytes))
