"""An engine's memory, from PyTorch's allocator."""

import torch
from stepcast.torch import _native

# Arrays that an update walks side by side would evict each other from a CPU's cache if all started alike in a page.
STAGGER_BYTES = 768
STAGGERS = 16


def can_move(weight: torch.Tensor) -> bool:
    """Whether it can be given other memory without any tensor that shares the present one being left behind."""
    storage = weight.untyped_storage()
    if storage.nbytes() != weight.nbytes or (storage.is_shared() and not weight.is_cuda):
        return False
    is_alone = torch._C._storage_Use_Count(storage._cdata) <= 2  # The weight's, and ours.
    # A NumPy array keeps the address itself, and marks the storage as not resizable.
    return is_alone or (_can_swap_storages() and storage.resizable())


def _can_swap_storages() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # From PyTorch 2.12.


def move(weight: torch.Tensor, home: torch.Tensor) -> None:
    """Its storage then holds nothing else, so torch.save and safetensors take it for a separate tensor."""
    alone = torch.from_dlpack(home)
    if _can_swap_storages():
        weight.untyped_storage()._swap_data_ptr_(alone.untyped_storage())
    else:
        weight.data = alone


class Memory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[torch.Tensor] = []

    def allocate(self, size_bytes: int) -> int:
        on_cpu = self._device.type == "cpu"
        stagger = len(self._blocks) % STAGGERS * STAGGER_BYTES if on_cpu else 0
        block = torch.empty(stagger + max(size_bytes, 1), dtype=torch.uint8, device=self._device)[stagger:]
        if on_cpu:
            _native.prefer_huge_pages(block.data_ptr(), size_bytes)
        self._blocks.append(block.zero_())
        if not on_cpu:
            torch.cuda.current_stream(self._device).synchronize()  # The engine uses it on streams of its own.
        return block.data_ptr()

    def tensor_at(self, address: int, like: torch.Tensor) -> torch.Tensor:
        block = next(block for block in self._blocks if 0 <= address - block.data_ptr() < len(block))
        first = address - block.data_ptr()
        flat = block[first : first + like.nbytes].view(like.dtype)
        return flat.as_strided(like.shape, like.stride())
