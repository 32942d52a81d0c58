"""The state moves between numbers of ranks, layouts and optimizers."""

import copy

import pytest
import torch.distributed.checkpoint as dcp
from ranks import DEVICES, on_ranks, own_rank
from small_model import NUMBERS, TINY_BUCKETS, adamw_trained, assert_same_weights, network, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import stepcast
import torch
from stepcast.torch import DistributedFusedAdam, DistributedFusedLAMB

pytestmark = pytest.mark.parametrize("device", DEVICES)
BEFORE, AFTER = range(3), range(3, 7)


def switch_and_back(device):
    model = network(device)
    state = None
    for make, steps in ((torch.optim.AdamW, [0]), (DistributedFusedAdam, [1, 2, 3]), (torch.optim.AdamW, [4, 5])):
        optimizer = make(model.parameters(), **(NUMBERS if state is None else {}))
        if state is not None:
            optimizer.load_state_dict(state)
        train(model, optimizer, steps)
        state = optimizer.state_dict()
    assert [int(entry["step"]) for entry in state["state"].values()] == [6] * 7 + [2] * 2
    assert_same_weights(model, adamw_trained(range(6), device))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_user_can_switch_from_adamw_and_back(ranks, device):
    on_ranks(ranks, switch_and_back, device)


def resume_exactly(device, make, dtype, options):
    model = network(device).to(dtype)
    optimizer = make(model.parameters(), **NUMBERS, **options)
    train(model, optimizer, BEFORE)
    weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    expected = copy.deepcopy(train(model, optimizer, AFTER))

    fresh = network(device, seed=1).to(dtype)
    for resumed, loader in ((fresh, make(fresh.parameters(), **options)), (model, optimizer)):
        untouched = copy.deepcopy(resumed)
        loader.load_state_dict(state)
        assert_same_weights(resumed, untouched, tolerance=0)
        resumed.load_state_dict(weights)
        assert_same_weights(train(resumed, loader, AFTER), expected, 2e-3 if "with_scaled_states" in options else 0)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (DistributedFusedAdam, torch.float32, TINY_BUCKETS),
        (DistributedFusedAdam, torch.bfloat16, {**TINY_BUCKETS, "overlap_param_sync": True}),
        (DistributedFusedAdam, torch.bfloat16, {"overlap_param_sync": True, "contiguous_param_buffer": False}),
        (DistributedFusedAdam, torch.bfloat16, {"param_sync_dtype": torch.float32}),
        (DistributedFusedAdam, torch.float16, {}),
        (DistributedFusedAdam, torch.float16, {"dtype": torch.float16, "with_scaled_states": True}),
        (DistributedFusedLAMB, torch.bfloat16, {"param_order": range(9)}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(ranks, make, dtype, options, device):
    on_ranks(ranks, resume_exactly, device, make, dtype, options)


def with_helpers(device, folder, saves):
    model = network(device, seed=0 if saves else 1)
    optimizer = DistributedFusedAdam(model.parameters(), **(NUMBERS if saves else TINY_BUCKETS))
    if saves:
        train(model, optimizer, BEFORE).zero_grad()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    if not saves:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same_weights(train(model, optimizer, AFTER), adamw_trained(range(AFTER.stop), device))


def in_shards(device, folder, saves):
    model = network(device, seed=0 if saves else 1)
    optimizer = DistributedFusedAdam(model.parameters(), **(NUMBERS if saves else TINY_BUCKETS))
    if saves:
        train(model, optimizer, BEFORE)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(sharded=True)}
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    if not saves:
        optimizer.load_state_dict(state["optimizer"])
    with pytest.raises(stepcast.InputError, match="only this rank's part"):
        torch.save(state, folder / f"lost{own_rank()}.pt")
    assert_same_weights(train(model, optimizer, AFTER), adamw_trained(range(AFTER.stop), device))


@pytest.mark.parametrize("body", [with_helpers, in_shards])
def test_distributed_checkpoints_load_on_other_ranks(body, device, tmp_path):
    on_ranks(2, body, device, tmp_path, True)
    on_ranks(3, body, device, tmp_path, False)


def refuse_other_memory_format(device):
    optimizers = [
        DistributedFusedAdam(torch.nn.Conv2d(3, 4, 2).to(device, memory_format=form).parameters())
        for form in (torch.channels_last, torch.contiguous_format)
    ]
    with pytest.raises(stepcast.InputError, match="memory format"):
        optimizers[1].load_state_dict(optimizers[0].state_dict(sharded=True))


def test_flat_shards_are_not_taken_for_another_memory_format(device):
    on_ranks(1, refuse_other_memory_format, device)


def refuse_misfits(device):
    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS)
    train(model, optimizer, BEFORE)
    good = optimizer.state_dict()
    for spoil, words in (
        (lambda state: state["param_groups"][0]["params"].pop(), "groups of"),
        (lambda state: state["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda state: state["state"][8].update(exp_avg=torch.zeros(2)), "exp_avg of parameter 8 has the shape"),
        (lambda state: state["state"][8].pop("exp_avg_sq"), "lacks exp_avg_sq"),
        (lambda state: state["state"][8].update(residual=torch.zeros(13)), "delete residual"),
        (lambda state: state["state"].clear() if own_rank() else None, "rank 1 has nothing more"),
    ):
        state = copy.deepcopy(good)
        spoil(state)
        with pytest.raises(stepcast.InputError, match=words):
            optimizer.load_state_dict(state)
    assert_same_weights(train(model, optimizer, AFTER), adamw_trained(range(AFTER.stop), device))


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(device):
    on_ranks(2, refuse_misfits, device)
