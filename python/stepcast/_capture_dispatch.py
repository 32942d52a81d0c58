"""Makes meta tensors take the paths that CUDA tensors take: fused operators, and autocast."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import torch
from stepcast._capture_kernels import tensors_in
from torch import Tensor

_aten = torch.ops.aten
_META = torch.device("meta")

# From "CUDA Op-Specific Behavior" in the manual of torch.amp. PyTorch has no autocast for the meta device.
_NARROWED = frozenset(
    """addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    einsum linear matmul __matmul__ __rmatmul__ mm multi_head_attention_forward mv prelu scaled_dot_product_attention
    gru gru_cell lstm lstm_cell rnn_relu rnn_tanh _grouped_mm""".split()  # noqa: SIM905
)
_WIDENED = frozenset(
    """acos asin binary_cross_entropy_with_logits cdist cosh cosine_similarity cross_entropy cumprod cumsum exp
    expm1 group_norm huber_loss interpolate kl_div l1_loss layer_norm log log10 log1p log2 log_softmax logsumexp
    mse_loss nll_loss norm normalize pow __pow__ __rpow__ prod reciprocal rsqrt sinh smooth_l1_loss softmax
    softplus sum tan""".split()  # noqa: SIM905
)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    plain = attn_mask is None and query.element_size() == 2 and query.shape[-1] == value.shape[-1]
    if query.dim() != 4 or key.dim() != 4 or (key.shape[1] != query.shape[1] and not (plain and enable_gqa)):
        return _aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if plain:
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
    return _aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, is_causal)[0]


def _dropout(source: Tensor, probability: float, train: bool) -> Any:
    return _aten.native_dropout(source, probability, train)[0] if train and probability > 0 else source


def _rms_norm(source: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    """The fused kernel moves and keeps what a layer norm does."""
    return _aten.native_layer_norm(source, shape, weight, None, eps or 0.0)[0]


class _Calls(TorchFunctionMode):
    """Sends what is meant for a GPU to the meta device, and casts as CUDA's autocast does while the CPU's is on."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "cuda":
            return args[0].to(_META)
        if _names_a_gpu(kwargs.get("device")):
            kwargs["device"] = _META
        if name == "to":
            args = [_META if _names_a_gpu(argument) else argument for argument in args]
        if name in ("tensor", "as_tensor") and str(kwargs.get("device")) == "meta" and not tensors_in(args):
            # Built there directly, it would lose its values unseen.
            return func(*args, **{**kwargs, "device": "cpu"}).to(_META)
        if torch.is_autocast_enabled("cpu") and (name in _NARROWED or name in _WIDENED):
            dtype = torch.get_autocast_dtype("cpu") if name in _NARROWED else torch.float32
            args, kwargs = tree_map_only(
                Tensor, lambda one: one.to(dtype) if one.is_meta and one.is_floating_point() else one, (args, kwargs)
            )
        return func(*args, **kwargs)


def _names_a_gpu(argument: object) -> bool:
    return isinstance(argument, str | torch.device) and str(argument).startswith("cuda")


@contextlib.contextmanager
def _autocast_on_meta() -> Iterator[None]:
    """Models pass their input's device to `torch.autocast`, which refuses this one. The CPU's switch stands in."""
    original = torch.autocast.__init__

    def initialise(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with mock.patch.object(torch.autocast, "__init__", initialise):
        yield


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """On the meta device PyTorch would break the fused operators into their parts, which keep far more."""
    with torch.library._scoped_library("aten", "IMPL") as library, _autocast_on_meta(), _Calls():
        for name, fused in {
            "scaled_dot_product_attention": _attention,
            "dropout": _dropout,
            "rms_norm": _rms_norm,
        }.items():
            library.impl(name, fused, "AutogradMeta")
        yield
