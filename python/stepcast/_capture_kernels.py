"""What each of PyTorch's operators launches on a GPU, as the kernels of a job file (docs/job-file.md)."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

import torch
from torch import Tensor

Kernel = dict[str, Any]

TYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

# Operators go by their names, without the underscore that ends the in-place ones.
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_LOOKUPS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "gather", "index", "index_select", "take"}
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_"}
_OVERWRITES = {"copy", "fill", "zero", "bernoulli", "normal", "uniform"}
_ROW_WISE_WORDS = ("norm", "softmax", "pool", "sum", "mean", "var", "amax", "argmax", "loss", "sort", "topk")
_UNPRICED_PREFIXES = ("_fft", "linalg_", "_linalg_", "_cdist", "_trilinear", "_scaled_mm", "_int_mm", "_weight_int")


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors of any nest of lists, tuples and dictionaries."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def only_allocates(name: str) -> bool:
    """Whether the operator leaves its result unwritten."""
    return name in _ALLOCATIONS


def has_unknown_arithmetic(namespace: str, name: str) -> bool:
    """Whether the operator may compute for longer than its memory traffic takes, in a way that no kernel describes."""
    return namespace != "aten" or (name.startswith(_UNPRICED_PREFIXES) and name != "linalg_vector_norm")


def _bytes(tensors: Iterable[Tensor]) -> int:
    """A broadcast dimension is read once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
        for tensor in tensors
    )


def _shaped(kind: str, sizes: Sequence[int], operand: Tensor, **more: object) -> list[Kernel]:
    if 0 in sizes:
        return []
    return [{kind: [int(size) for size in sizes], "type": TYPE_NAMES.get(operand.dtype, "fp32"), **more}]


def _require_one_type(left: Tensor, right: Tensor) -> None:
    """The meta device lets pass what a GPU refuses."""
    if left.dtype != right.dtype:
        raise ValueError(f"the model multiplies {left.dtype} by {right.dtype}; convert the inputs, or give autocast=")


def _product(left: Tensor, right: Tensor) -> list[Kernel]:
    _require_one_type(left, right)
    rows = left.shape[-2] if left.dim() > 1 else 1
    columns = right.shape[-1] if right.dim() > 1 else 1
    return _shaped("gemm", [rows, columns, left.shape[-1], left.shape[0] if left.dim() == 3 else 1], left)


def _grouped_product(args: Sequence[Any], result: Any) -> list[Kernel]:
    """Experts' products, with the tokens spread evenly. A two-dimensional operand holds all groups end to end."""
    left, right = args[:2]
    sizes = [left.shape[-2], right.shape[-1], left.shape[-1]]
    groups = next(tensor.shape[0] for tensor in (left, right, result) if tensor.dim() == 3)
    joined = {(2, 3): 0, (3, 2): 1, (2, 2): 2}.get((left.dim(), right.dim()))
    if joined is not None:
        sizes[joined] = math.ceil(sizes[joined] / groups)
    return _shaped("gemm", [*sizes, groups], left)


def _convolution_products(
    source: Tensor, weight: Tensor, target: Tensor, transposed: bool, groups: int
) -> list[Kernel]:
    """The products that give the output, the input's gradient and the weight's."""
    # The weight's first dimension is the channels of the side that has one position for each window.
    windows = source if transposed else target
    positions = windows.numel() // windows.shape[1]
    first, second, taps = weight.shape[0] // groups, weight.shape[1], math.prod(weight.shape[2:])
    to_windows, from_windows = [positions, first, second * taps], [positions, second, first * taps]
    passes = [from_windows, to_windows] if transposed else [to_windows, from_windows]
    traffic = sum(tensor.numel() * tensor.element_size() for tensor in (source, weight, target))
    return [
        kernel
        for sizes in (*passes, [first, second * taps, positions])
        for kernel in _shaped("convolution", [*sizes, groups], weight, bytes=traffic)
    ]


def _convolution(args: Sequence[Any], result: Any) -> list[Kernel]:
    source, weight, bias = args[:3]
    _require_one_type(source, weight)
    kernels = _convolution_products(source, weight, result, args[6], args[8])[:1]
    return kernels if bias is None else [*kernels, {"elementwise": 2 * _bytes([result])}]


def _convolution_backward(args: Sequence[Any], _: Any) -> list[Kernel]:
    gradient, source, weight = args[:3]
    kernels = [
        *_convolution_products(source, weight, gradient, args[7], args[9])[1:],
        {"reduction": _bytes([gradient])},
    ]
    return [kernel for kernel, wanted in zip(kernels, args[10], strict=False) if wanted]


def _attention(kind: str, query: Tensor, key: Tensor, value: Tensor, causal: bool, *biases: Any) -> list[Kernel]:
    batch, heads, queries, width = query.shape
    sizes = [batch, heads, key.shape[1], queries, key.shape[2], (width + value.shape[3]) // 2]
    kernels = _shaped(kind, sizes, query, **({"causal": True} if causal else {}))
    bias_bytes = _bytes(tensors_in(biases))
    return [*kernels, {"elementwise": bias_bytes}] if bias_bytes else kernels


def _argument(args: Sequence[Any], index: int) -> Any:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    return args[index] if index < len(args) else None


_SHAPED: dict[str, Callable[[Sequence[Any], Any], list[Kernel]]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda args, _: _product(args[0], args[1])),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), lambda args, _: _product(args[1], args[2])),
    "_grouped_mm": _grouped_product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention": lambda args, _: _attention(
        "attention", args[0], args[1], args[2], _argument(args, 4)
    ),
    "_scaled_dot_product_flash_attention_backward": lambda args, _: _attention(
        "attention_gradient", args[1], args[2], args[3], args[11]
    ),
    "_scaled_dot_product_efficient_attention": lambda args, _: _attention(
        "attention", args[0], args[1], args[2], _argument(args, 6), args[3]
    ),
    "_scaled_dot_product_efficient_attention_backward": lambda args, result: _attention(
        "attention_gradient", args[1], args[2], args[3], _argument(args, 11), args[4], result[3]
    ),
}


def _traffic_bytes(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Every input is read and every output written once, but for the operators that touch less or read twice."""
    if name.endswith("_like") or name.startswith("new_"):
        return _bytes(outputs)
    if name in _LOOKUPS:
        return _bytes(inputs[1:]) + 2 * _bytes(outputs)
    if name in _SCATTERS:
        return 3 * _bytes(inputs[1:])
    if name.removesuffix("_") in _OVERWRITES:
        return _bytes(inputs[1:] + outputs)
    if name.startswith("nll_loss"):
        return _bytes([min(inputs, key=Tensor.numel), *outputs])
    # These need their sums before they can write anything.
    reads_twice = "batch_norm" in name or "group_norm" in name or name.endswith("norm_backward")
    return (2 if reads_twice else 1) * _bytes(inputs) + _bytes(outputs)


def kernels_of(name: str, args: Sequence[Any], inputs: list[Tensor], result: Any) -> list[Kernel]:
    """The launches of one call that is no view. `inputs` are all of its tensors, those given by keyword too."""
    if shaped := _SHAPED.get(name.removesuffix("_")):
        return shaped(args, result)
    traffic = 0 if only_allocates(name) else _traffic_bytes(name, inputs, tensors_in(result))
    kind = "reduction" if any(word in name for word in _ROW_WISE_WORDS) else "elementwise"
    return [{kind: traffic}] if traffic else []
