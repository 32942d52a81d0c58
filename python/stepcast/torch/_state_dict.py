"""The optimizer's state in the form that torch.optim.AdamW saves."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from stepcast import InputError
from stepcast.torch._driver import Driver
from stepcast.torch._engine import Engine
from stepcast.torch._parameters import Group, Member
from stepcast.torch._sharded import ShardedState
from stepcast.torch._shares import Piece, Share, own_parts, read_shares, redistribute, room_for, write_share

Entry = dict[str, Any]
MASTER = "param"
RESIDUAL = "residual"
LAYOUT = "layout"  # Of a sharded entry, whose fields are flat.


def read_state(driver: Driver, *, sharded: bool, gather_on_root: bool) -> dict[int, Entry]:
    peers = driver.peers
    state: dict[int, Entry] = {}
    for engine in driver.engines:
        receivers = [rank for rank in engine.native.owners if rank == 0 or not gather_on_root]
        for member, share in zip(engine.members, read_shares(engine, peers.rank), strict=True):
            if RESIDUAL in share.fields:
                # Only their mean ever reaches the weights, and that suits any number of ranks.
                peers.add_up(share.fields[RESIDUAL].div_(peers.size))
            if sharded:
                fields = _sharded_fields(member, share, peers.rank) | {LAYOUT: _layout_of(member.weight)}
            else:
                wholes = redistribute(share, [(rank, 0, member.weight.numel()) for rank in receivers], peers)
                if peers.rank not in receivers:
                    continue
                fields = {
                    name: flat.as_strided(member.weight.shape, member.weight.stride()) for name, flat in wholes.items()
                }
            state[member.number] = {"step": _count_tensor(share.updates), **fields}
    return dict(sorted(state.items()))


def _count_tensor(updates: int) -> torch.Tensor:
    """In AdamW's float32, for as long as that is exact."""
    return torch.tensor(updates, dtype=torch.float32 if updates <= 1 << 24 else torch.float64, device="cpu")


def _layout_of(weight: torch.Tensor) -> torch.Tensor:
    strides = (stride if size > 1 else 0 for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return torch.tensor([weight.numel(), *weight.shape, *strides], device="cpu")


def _sharded_fields(member: Member, share: Share, rank: int) -> dict[str, torch.Tensor]:
    elements = member.weight.numel()
    return {
        name: ShardedState(elements, own_parts(values, share.pieces, rank)) for name, values in share.fields.items()
    }


def match_entries(saved: Mapping[str, Any], groups: Sequence[Group], members: Sequence[Member]) -> dict[int, Entry]:
    """The saved entries by the members' numbers, once they have proved to fit."""
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved["param_groups"], groups))
    if saved_sizes != sizes:
        raise InputError(
            f"the state_dict has groups of {saved_sizes} parameters, but the optimizer of {sizes}; use the same groups"
        )
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    entries: dict[int, Entry] = {}
    for key, member in zip(keys, members, strict=True):
        if not (entry := dict(saved["state"].get(key) or {})):
            continue
        if not entry.pop(LAYOUT, _layout_of(member.weight)).equal(_layout_of(member.weight)):
            raise InputError(
                f"the sharded state of {member.name} was saved under another shape or memory format; load it under "
                "that one, and convert it with state_dict()"
            )
        entry.setdefault("step", saved["state"].get("step"))  # Apex counts once for all.
        if entry["step"] is None or not 0 <= float(entry["step"]) < 2**62:
            raise InputError(f"the state of {member.name} has no count of steps; load the state of Adam, AdamW or LAMB")
        for name, values in entry.items():
            shape = (member.weight.numel(),) if isinstance(values, ShardedState) else member.weight.shape
            if name != "step" and getattr(values, "shape", None) != shape:
                raise InputError(
                    f"{name} of {member.name} has the shape {list(getattr(values, 'shape', []))}, but the parameter "
                    f"{list(member.weight.shape)}; load the state of this model, with its parameters in the same order"
                )
        entries[member.number] = entry
    return entries


def require_fit(entries: Mapping[int, Entry], engine: Engine, rank: int) -> None:
    """No moment may be missing, and nothing may be dropped without the user's word."""
    for index, member in enumerate(engine.members):
        entry = entries.get(member.number, {})
        for name in sorted((entry.keys() ^ set(engine.native.fields)) - {"step", MASTER}) if entry else ():
            if name in entry:
                raise InputError(
                    f"the state of {member.name} has {name}, which this optimizer does not keep; use the optimizer "
                    f"that saved it, or delete {name} from the state to drop it"
                )
            if name != RESIDUAL:
                raise InputError(
                    f"the state of {member.name} lacks {name}; load the state of the same kind of optimizer"
                )
        for values in (values for values in entry.values() if isinstance(values, ShardedState)):
            own = [(first, elements) for owner, first, elements in engine.native.pieces(index) if owner == rank]
            if own != [(first, len(part)) for first, part in values.parts]:
                raise InputError(
                    f"the sharded state of {member.name} is from another layout; fill this optimizer's own "
                    "state_dict(sharded=True) with torch.distributed.checkpoint.load, and load that"
                )


def write_state(engine: Engine, entries: Mapping[int, Entry], rank: int) -> None:
    """What is not there becomes zeros, and a master of zeros gives way to its weight."""
    counts = []
    for index, member in enumerate(engine.members):
        entry, pieces = entries.get(member.number, {}), engine.native.pieces(index)
        counts.append(int(entry.get("step", 0)))
        write_share(
            engine, index, {name: _own_values(entry.get(name), member, pieces, rank) for name in engine.native.fields}
        )
    engine.native.set_update_counts(counts)
    engine.doubt_masters()


def _own_values(saved: torch.Tensor | None, member: Member, pieces: Sequence[Piece], rank: int) -> torch.Tensor:
    values, weight = room_for(pieces, rank), member.weight
    if saved is None or len(values) == 0:
        return values.zero_()
    if isinstance(saved, ShardedState):
        return torch.cat([part for _, part in saved.parts])
    if saved.stride() != weight.stride():
        saved = torch.empty_strided(weight.shape, weight.stride(), dtype=saved.dtype, device=saved.device).copy_(saved)
    flat = saved.detach().as_strided([weight.numel()], [1])
    for first, part in own_parts(values, pieces, rank):
        part.copy_(flat.narrow(0, first, len(part)))
    return values
