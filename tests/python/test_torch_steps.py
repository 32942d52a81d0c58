"""What a training loop may do around the optimizer, on one rank and on several."""

import copy
import json
from contextlib import nullcontext
from unittest import mock

import pytest
import safetensors.torch
from ranks import DEVICES, on_ranks, own_rank, rank_count
from small_model import (
    NUMBERS,
    TINY_BUCKETS,
    Lamb,
    WithMasters,
    adamw_trained,
    assert_same_weights,
    loss_of,
    network,
    train,
)

import torch
from stepcast.torch import DistributedFusedAdam, DistributedFusedLAMB, from_job
from torch import nn

pytestmark = pytest.mark.parametrize("device", DEVICES)
on_one_and_two = pytest.mark.parametrize("ranks", [1, 2])
STEPS = range(6)

ADAM_LAYOUTS = [
    {},
    TINY_BUCKETS,
    {**TINY_BUCKETS, "overlap_param_sync": True},
    {**TINY_BUCKETS, "overlap_param_sync": True, "contiguous_param_buffer": False, "store_params": True},
    {**TINY_BUCKETS, "overlap_grad_sync": False, "contiguous_grad_buffer": True, "nccl_ub": True, "capturable": True},
]
LAMB_LAYOUTS = [
    {},
    {"dwu_num_blocks": 3, "dwu_num_chunks": 2, "dwu_num_rs_pg": 2, "set_param_views_to_flat_buffer": False},
    {"dwu_group_size": 1, "dwu_num_ar_pg": 2, "dwu_num_blocks": 2},
    {"full_ar": True, "param_order": [8, 0, 1, 2, 3, 4, 5, 6, 7]},
    {"clip_after_ar": False, "fused_norm": True, "fuse_scale": True},
]


def lamb_trained(device, **options):
    model = network(device)
    return train(model, Lamb(model.parameters(), **NUMBERS), STEPS, **options)


def try_layouts(device):
    for make, layouts, expected in (
        (DistributedFusedAdam, ADAM_LAYOUTS, adamw_trained(STEPS, device, clip=0.5)),
        (DistributedFusedLAMB, LAMB_LAYOUTS, lamb_trained(device, clip=0.5)),
    ):
        for options in layouts:
            model = network(device, seed=own_rank())
            train(model, make(model.parameters(), **NUMBERS, **options), STEPS, clip=0.5, micro_batches=2)
            assert_same_weights(model, expected)
    with pytest.raises(AssertionError):
        assert_same_weights(model, lamb_trained(device))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_layout_gives_the_weights_of_one_process(ranks, device):
    on_ranks(ranks, try_layouts, device)


def try_copies_of_the_state(device):
    groups = [torch.distributed.new_group(members) for members in ([0, 1], [2, 3], [0, 2], [1, 3])]
    owners, copies = groups[own_rank() // 2], groups[2 + own_rank() % 2]
    model = network(device)
    options = {"distributed_process_group": owners, "redundant_process_group": copies, **TINY_BUCKETS}
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, **options)
    assert_same_weights(train(model, optimizer, STEPS), adamw_trained(STEPS, device))
    assert len(optimizer.state_dict()["state"]) == 9
    assert len(optimizer.state_dict(gather_on_root=True)["state"]) == (9 if own_rank() == 0 else 0)

    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, process_group=copies)
    for step in STEPS:
        optimizer.zero_grad()
        loss_of(model, step, own_rank() // 2, 2).backward()
        optimizer.step()
    assert_same_weights(model, adamw_trained(STEPS, device))


def test_groups_of_ranks(device):
    on_ranks(4, try_copies_of_the_state, device)


def try_job(device, path):
    model = network(device)
    optimizer = from_job(model.parameters(), path, **NUMBERS)
    for steps, micro_batches in ((STEPS[:3], 1), (STEPS[3:], 2)):
        train(model, optimizer, steps, micro_batches=micro_batches)
    is_lamb = json.loads(path.read_text())["optimizer"]["kind"] == "lamb"
    assert_same_weights(model, lamb_trained(device, clip=0.5) if is_lamb else adamw_trained(STEPS, device, clip=0.5))


@on_one_and_two
@pytest.mark.parametrize(
    "optimizer",
    [
        {"kind": "nemo-adam", "bucket_cap_mb": 0.004, "overlap_param_sync": True, "contiguous_param_buffer": True},
        {"kind": "adam-2022", "bucket_cap_mb": 0.002, "grad_sync_dtype": "fp16"},
        {"kind": "megatron", "bucket_size": 500, "overlap_grad_reduce": True, "overlap_param_gather": True},
        {"kind": "ddp"},
        {"kind": "fsdp"},
        {"kind": "lamb", "e5m2_allgather": True, "dwu_group_size": 8},
    ],
    ids=lambda optimizer: optimizer["kind"],
)
def test_a_job_for_16_bit_weights_on_64_gpus_trains_fp32_weights_unrounded(ranks, optimizer, device, tmp_path):
    job = {
        "model": {"layers": 2, "hidden": 64, "heads": 4, "vocab": 100},
        "cluster": {"topology": "dgx-h100", "gpus": 64},
        "optimizer": {**optimizer, "max_grad_norm": 0.5},
    }
    (tmp_path / "best.json").write_text(json.dumps(job))
    on_ranks(ranks, try_job, device, tmp_path / "best.json")


def try_narrow_weights(device, dtype):
    for ours, plain in ((DistributedFusedAdam, torch.optim.AdamW), (DistributedFusedLAMB, Lamb)):
        model, expected = network(device), network(device)
        for each in (model, expected):
            each.body.to(dtype)
        optimizer, masters = ours(model.parameters(), **NUMBERS), WithMasters(expected, plain)
        # The same gradient on every rank, whose mean is exact. Each step alone would round to nothing in bf16.
        for group in (*optimizer.param_groups, *masters.optimizer.param_groups):
            group["lr"] = 1e-4
        for step in range(20):
            for one, other in zip(model.parameters(), expected.parameters(), strict=True):
                one.grad = other.grad = torch.full_like(one, 0.25 * (1 + step % 2))
            optimizer.step()
            masters.step()
        state = optimizer.state_dict()["state"]
        for index, (weight, master) in enumerate(zip(model.parameters(), masters.masters, strict=True)):
            assert ("param" in state[index]) == (weight.dtype is dtype)
            kept = state[index].get("param", weight.detach().cpu())
            torch.testing.assert_close(kept, master.cpu(), rtol=0, atol=1e-5)
            torch.testing.assert_close(weight.float().cpu(), kept, rtol=torch.finfo(weight.dtype).eps / 2, atol=1e-7)


@on_one_and_two
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_have_fp32_masters_beside_fp32_weights(ranks, dtype, device):
    on_ranks(ranks, try_narrow_weights, device, dtype)


def try_scaler(device, unscaling):
    def run(model, optimizer, is_ours):
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)
        for step in range(8):
            optimizer.zero_grad()
            loss = loss_of(model, step) if is_ours else loss_of(model, step, 0, 1)
            overflows = step == 3 and (not is_ours or own_rank() == rank_count() - 1)
            scaler.scale(loss * (float("inf") if overflows else 1)).backward()
            if is_ours and unscaling == "scaler" and step % 2:
                optimizer.grad_norm()
            if not is_ours or unscaling == "scaler" or (unscaling == "changing" and step > 4):
                scaler.unscale_(optimizer)
            elif unscaling == "optimizer" or (unscaling == "wrapped" and rank_count() > 1):
                optimizer.unscale_grads(grad_scaler=scaler)
            optimizer.clip_grad_norm(0.5) if is_ours else nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if is_ours and unscaling == "wrapped":
                optimizer.step = lambda: DistributedFusedAdam.step(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    model, expected = network(device), network(device)
    scale = run(model, DistributedFusedAdam(model.parameters(), **NUMBERS, **TINY_BUCKETS), True)
    assert scale == run(expected, torch.optim.AdamW(expected.parameters(), **NUMBERS), False) == 4096
    assert_same_weights(model, expected)


@on_one_and_two
@pytest.mark.parametrize("unscaling", ["none", "optimizer", "scaler", "changing", "wrapped"])
def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(ranks, unscaling, device):
    on_ranks(ranks, try_scaler, device, unscaling)


def try_global_scale(device):
    model = network(device)
    optimizer = DistributedFusedLAMB(model.parameters(), **NUMBERS, max_grad_norm=0.5)
    optimizer.set_global_scale(torch.tensor([64.0], device=device))
    for step in STEPS:
        optimizer.zero_grad()
        for part in (0, 1):
            optimizer.set_is_accumulation_step(part == 0)
            (32 * loss_of(model, step, 2 * own_rank() + part, 2 * rank_count())).backward()
        optimizer.complete_reductions()
        torch.testing.assert_close(optimizer.L2_grad_norm, 64 * optimizer.grad_norm().reshape(1))
        optimizer.step()
    assert_same_weights(model, lamb_trained(device, clip=0.5))


def test_lamb_follows_apex_s_calls(device):
    on_ranks(2, try_global_scale, device)


def try_changes(device):
    """The same loop, full of changes in mid-training, under both optimizers."""

    def run(make, part, parts):
        model = network(device)
        model.table.requires_grad_(False)
        optimizer = make([model.table.weight, *model.body[0].parameters()], **NUMBERS)
        optimizer.add_param_group({"params": model.rare.parameters(), "eps": 0.1})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)
        for step in range(11):
            if step == 2:
                model.table.requires_grad_(True)
            if step == 4:
                optimizer.add_param_group({"params": model.body[2].parameters(), "lr": 0.01})
            if step == 5:
                model.body[0].weight.data = model.body[0].weight.data * 2
            if step == 6:
                model.load_state_dict(network(device, seed=5).state_dict())
            optimizer.param_groups[0]["weight_decay"] = 0.05 * step
            model.zero_grad(set_to_none=step != 8)
            if step == 7:  # A batch that is thrown away after a look at its norm.
                loss_of(model, 99, part, parts).backward()
                optimizer.clip_grad_norm(1e-3) if hasattr(optimizer, "no_sync") else None
                model.zero_grad()
            optimizer.step(lambda step=step: loss_of(model, step, part, parts).backward())
            if step < 3:
                scheduler.step()
        return model

    ours = run(lambda *given, **numbers: DistributedFusedAdam(*given, **numbers, **TINY_BUCKETS), None, None)
    assert_same_weights(ours, run(torch.optim.AdamW, 0, 1))


@on_one_and_two
def test_groups_weights_and_hyperparameters_may_change_between_steps(ranks, device):
    on_ranks(ranks, try_changes, device)


def try_habits(device, options):
    """Things that loops do between the optimizer's calls, under both optimizers."""

    def run(make, part, parts):
        model = network(device)
        optimizer = make(model.parameters(), **NUMBERS)
        is_ours = hasattr(optimizer, "no_sync")
        bias = model.rare.bias.detach().numpy() if device == "cpu" else None
        for step in range(9):
            model.body[0].requires_grad_(step % 2 == 0)
            model.body[2].requires_grad_(step % 2 == 1)
            model.zero_grad()
            loss_of(model, step, part, parts).backward()
            optimizer.clip_grad_norm(0.1) if is_ours else nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            model.body[3].weight.grad = None
            with torch.inference_mode(is_ours and step == 0):
                optimizer.step()
            model.table.weight.data.clamp_(-1, 1)
            if step == 2:
                optimizer.state.clear()
            if step == 5:  # A moving average stands in for the weights while they are saved.
                kept = [weight.data for weight in model.parameters()]
                for weight in model.parameters():
                    weight.data = torch.zeros_like(weight)
                state = optimizer.state_dict()
                for weight, values in zip(model.parameters(), kept, strict=True):
                    weight.data = values
                optimizer = make(model.parameters())
                optimizer.load_state_dict(state)
            if step == 6:
                model.table.weight.data = model.table.weight.data * 0.5
        assert bias is None or torch.from_numpy(bias).equal(model.rare.bias)
        return model

    ours = run(lambda *given, **numbers: DistributedFusedAdam(*given, **numbers, **options), None, None)
    assert_same_weights(ours, run(torch.optim.AdamW, 0, 1))


@on_one_and_two
@pytest.mark.parametrize("options", [{}, {"store_params": True}, {"contiguous_param_buffer": False}])
def test_freezing_clamping_resetting_and_swapping_lose_nothing(ranks, options, device):
    on_ranks(ranks, try_habits, device, options)


def try_collective_after_backward(device):
    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, **TINY_BUCKETS)
    train(model, optimizer, [1])
    optimizer.zero_grad()
    loss_of(model, 0).backward()
    assert optimizer._driver.engines[0].is_reduced


def test_a_rank_that_lacks_a_gradient_has_issued_all_its_buckets_when_backward_returns(device):
    on_ranks(2, try_collective_after_backward, device)


def try_uneven_passes(device):
    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, **TINY_BUCKETS)
    for step in STEPS:
        optimizer.zero_grad()
        passes = 1 + (step + own_rank()) % 3
        for _ in range(passes):
            (loss_of(model, step) / passes).backward()
        if step == 4:
            optimizer.state_dict()
        optimizer.step()
    assert_same_weights(model, adamw_trained(STEPS, device))


def test_ranks_may_differ_in_their_number_of_backward_passes(device):
    on_ranks(2, try_uneven_passes, device)


def try_edits_of_narrow_weights(device):
    for make in (DistributedFusedAdam, DistributedFusedLAMB):
        for dtype in (torch.bfloat16, torch.float16):
            model = network(device).to(dtype)
            optimizer = make(model.parameters(), **NUMBERS)
            train(model, optimizer, range(3))
            with torch.no_grad():
                model.body[0].weight.zero_()
            optimizer.param_groups[0]["lr"] = 0
            train(model, optimizer, range(1))
            assert not model.body[0].weight.any()


@on_one_and_two
def test_a_master_gives_way_to_a_weight_that_the_user_has_changed(ranks, device):
    on_ranks(ranks, try_edits_of_narrow_weights, device)


def try_strides(device):
    def run(make):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(2), nn.LSTM(4, 3))
        model.to(device, memory_format=torch.channels_last)
        optimizer = make(model.parameters(), **NUMBERS)
        for _ in STEPS:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                features = model[:2](torch.randn(2, 3, 4, 4, device=device))
            model[2](features.float())[0].sum().backward()
            optimizer.step()
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
        return model, optimizer.state_dict()["state"][0]["exp_avg"].cpu()

    (model, moment), (expected, expected_moment) = run(DistributedFusedAdam), run(torch.optim.AdamW)
    assert_same_weights(model, expected)
    torch.testing.assert_close(moment, expected_moment)
    assert model[0].bias.untyped_storage().nbytes() == 20
    assert len(safetensors.torch.load(safetensors.torch.save(model[2].state_dict()))) == 4


@on_one_and_two
def test_weights_keep_their_strides_and_look_separate(ranks, device):
    on_ranks(ranks, try_strides, device)


def try_aliases(device, can_swap):
    for dtype, make in (
        (torch.float32, DistributedFusedAdam),
        (torch.bfloat16, DistributedFusedAdam),
        (torch.bfloat16, DistributedFusedLAMB),
    ):
        model, expected = network(device).to(dtype), network(device).to(dtype)
        train(expected, make(expected.parameters(), **NUMBERS), STEPS)
        flat = torch.cat([model.rare.weight.detach().flatten(), model.rare.bias.detach()])
        model.rare.weight.data, model.rare.bias.data = flat[:-13].view(13, 13), flat[-13:]
        with (
            mock.patch("stepcast.torch._memory._can_swap_storages", return_value=False)
            if not can_swap
            else nullcontext()
        ):
            optimizer = make(model.parameters(), **NUMBERS)
            alias = model.table.weight.detach()
            train(model, optimizer, STEPS)
        assert_same_weights(model, expected, tolerance=0)
        assert alias.equal(model.table.weight)
        assert flat[-13:].equal(model.rare.bias)


@on_one_and_two
@pytest.mark.parametrize("can_swap", [True, False])
def test_a_tensor_that_shares_a_weight_s_memory_follows_it(ranks, can_swap, device):
    on_ranks(ranks, try_aliases, device, can_swap)


def try_overlap(device, compiles):
    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, **TINY_BUCKETS, overlap_param_sync=True)
    train(model, optimizer, STEPS[:3])
    assert type(model.table.weight) is not nn.Parameter
    assert_same_weights(copy.deepcopy(model), adamw_trained(STEPS[:3], device))
    train(model, optimizer, STEPS[3:4])
    train(torch.compile(model, backend="aot_eager") if compiles else model, optimizer, STEPS[4:])
    assert (type(model.table.weight) is nn.Parameter) == compiles
    assert_same_weights(model, adamw_trained(STEPS, device))


@pytest.mark.parametrize("compiles", [False, True])
def test_overlapped_gathers_end_before_a_weight_is_read(compiles, device):
    on_ranks(2, try_overlap, device, compiles)


def try_native_reader(device):
    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, **TINY_BUCKETS, overlap_param_sync=True)
    plain_forward = model.body[0].forward

    def unseen_forward(hidden):
        with torch._C.DisableTorchFunction():
            return plain_forward(hidden)

    model.body[0].forward = unseen_forward
    train(model, optimizer, STEPS)
    assert type(model.body[0].weight) is nn.Parameter
    assert type(model.body[2].weight) is not nn.Parameter
    assert_same_weights(model, adamw_trained(STEPS, device))


def test_a_weight_that_native_code_reads_is_whole_when_step_returns(device):
    on_ranks(2, try_native_reader, device)


def try_norms(device):
    model, expected = network(device), network(device)
    optimizer = DistributedFusedAdam(model.parameters())
    loss_of(model, 1).backward()
    loss_of(expected, 1, 0, 1).backward()
    for ours, theirs in ((model, expected), (model.body, expected.body)):
        wanted = nn.utils.get_total_norm([weight.grad for weight in theirs.parameters()])
        torch.testing.assert_close(optimizer.grad_norm(ours.parameters()), wanted)
    optimizer.unscale_grads(inv_scale=0.25)
    torch.testing.assert_close(optimizer.grad_norm(model.body.parameters()), wanted / 4)
    buffer = optimizer.grad_buffer_view(optimizer.parameter(0, 0))
    optimizer.zero_grad()
    assert model.table.weight.grad is buffer
    buffer[0, 0] = 3 * rank_count() if own_rank() == 0 else 0
    assert optimizer.grad_norm() == 3


@on_one_and_two
def test_norms_are_of_the_mean_gradient(ranks, device):
    on_ranks(ranks, try_norms, device)


def state_elements(device):
    weights = [nn.Parameter(torch.zeros(300_000, device=device)) for _ in range(10)]
    optimizer = DistributedFusedAdam(weights)
    optimizer.init_params()
    state = optimizer.state_dict(sharded=True)["state"]
    return sum(len(part) for entry in state.values() for _, part in entry["exp_avg"].parts)


def test_each_rank_keeps_its_share_of_the_state(device):
    shares = on_ranks(3, state_elements, device)
    assert sum(shares) == 3_000_000
    assert max(shares) < 1_001_000
