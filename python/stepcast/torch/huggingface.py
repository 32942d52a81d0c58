"""Hugging Face's Trainer and Accelerate on several ranks, with one of stepcast's optimizers in the place of DDP."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import transformers

import torch
from stepcast import InputError
from stepcast.torch import DistributedFusedAdam, DistributedOptimizer

__all__ = ["Trainer", "replace_ddp"]


def _optimizer_of(accelerator: Any) -> DistributedOptimizer:
    optimizer = accelerator._optimizers[-1].optimizer if accelerator._optimizers else None
    if not isinstance(optimizer, DistributedOptimizer):
        raise InputError("without DDP, only an optimizer of stepcast.torch averages the gradients; prepare one of them")
    if any(other.optimizer is not optimizer for other in accelerator._optimizers):
        raise InputError(
            "this Accelerator has several optimizers; prepare one, with a group for each part of the model"
        )
    return optimizer


def replace_ddp(accelerator: Any) -> None:
    """Makes an Accelerator leave models unwrapped, and accumulate and clip through the optimizer that it prepares."""
    if accelerator.distributed_type.value in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        raise InputError(f"stepcast's optimizers shard by themselves; switch {accelerator.distributed_type.value} off")
    prepare_model, backward = accelerator.prepare_model, accelerator.backward

    def clip_grad_norm_(parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> torch.Tensor:
        optimizer = _optimizer_of(accelerator)
        if accelerator.scaler is not None:
            optimizer.unscale_grads(grad_scaler=accelerator.scaler)
        return optimizer.clip_grad_norm(max_norm, parameters, norm_type)

    def checked_backward(*arguments: Any, **options: Any) -> None:
        _optimizer_of(accelerator)
        backward(*arguments, **options)

    # For evaluation, Accelerate does all the rest, such as autocast and compilation.
    accelerator.prepare_model = functools.partial(prepare_model, evaluation_mode=True)
    accelerator.no_sync = lambda model: _optimizer_of(accelerator).no_sync()
    accelerator.clip_grad_norm_ = clip_grad_norm_
    accelerator.backward = checked_backward


class Trainer(transformers.Trainer):
    """Takes the same arguments. Unless it is given an optimizer, it makes a DistributedFusedAdam in AdamW's place."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return
        args = self.args
        if args.optim not in ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused"):
            raise InputError(f"optim is {args.optim}, but this Trainer has AdamW; leave it out, or pass `optimizers`")
        numbers = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        self.optimizer_cls_and_kwargs = (DistributedFusedAdam, numbers)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        replace_ddp(self.accelerator)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        if self.optimizer is None:
            self.accelerator._optimizers.clear()  # That of an earlier `train`.
        return super().create_optimizer(*arguments, **options)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # Only the ranks that write would ask for the state, and all must.
        optimizer = _optimizer_of(self.accelerator)
        state = optimizer.state_dict(gather_on_root=not self.args.save_on_each_node)
        with contextlib.ExitStack() as restore:
            vars(optimizer)["state_dict"] = lambda: state
            restore.callback(vars(optimizer).pop, "state_dict")
            super()._save_optimizer_and_scheduler(output_dir)
