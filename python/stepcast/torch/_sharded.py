"""A field of a parameter's state as torch.distributed.checkpoint saves it: each rank only its own pieces."""

from collections.abc import Sequence
from typing import Any

import torch
from stepcast import InputError


class ShardedState(torch.Tensor):
    """Flat, in the order of the weight's memory. `parts` are this rank's values, each with its first element."""

    parts: Sequence[tuple[int, torch.Tensor]]

    def __new__(cls, elements: int, parts: Sequence[tuple[int, torch.Tensor]]) -> "ShardedState":
        made: ShardedState = torch.Tensor._make_wrapper_subclass(
            cls, [elements], dtype=torch.float32, device=torch.device("cpu")
        )
        made.parts = parts
        return made

    def __init__(self, elements: int, parts: Sequence[tuple[int, torch.Tensor]]) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.is_pinned.default:
            return False
        raise InputError(
            "a sharded state_dict is only for torch.distributed.checkpoint's save and load; use state_dict()"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise InputError("torch.save would keep only this rank's part of a sharded state_dict; use state_dict()")

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"ShardedState({len(self)} elements, {sum(len(part) for _, part in self.parts)} of them here)"

    # The protocol of torch.distributed.checkpoint, which takes a second to import.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size([first]), part.size()) for first, part in self.parts]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties(dtype=torch.float32)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return dict(self.parts)[index.offset[0]]
