"""What would train wrongly or hang gets an error that names the cause."""

import gc
import os
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch.distributed as dist
from ranks import DEVICES, on_ranks, own_rank, parts_early
from small_model import NUMBERS, TINY_BUCKETS, adamw_trained, assert_same_weights, loss_of, network, train

import stepcast
import torch
from stepcast.torch import DistributedFusedAdam, DistributedFusedLAMB, DistributedSparseOptimizer, from_job
from torch import nn


def refused(words):
    return pytest.raises(stepcast.InputError, match=words)


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launched_process_without_a_group_does_not_train_alone(variable, monkeypatch):
    monkeypatch.setenv(variable, "4")
    with refused(f"{variable} is 4.*init_process_group"):
        DistributedFusedAdam(network().parameters())


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (DistributedFusedAdam, {"lr": float("nan")}, "lr of group 0"),
        (DistributedFusedAdam, {"betas": (0.9, 1.0)}, "betas"),
        (DistributedFusedAdam, {"amsgrad": True}, "amsgrad"),
        (DistributedFusedAdam, {"bucket_cap_mb": -1}, "bucket_cap_mb"),
        (DistributedFusedAdam, {"dtype": torch.float64}, "dtype"),
        (DistributedFusedAdam, {"device": "cuda"}, "parameters are on cpu"),
        (DistributedFusedAdam, {"timeout": 0}, "timeout"),
        (DistributedFusedLAMB, {"skip_allgather": True}, "skip_allgather"),
        (DistributedFusedLAMB, {"dwu_group_size": 3}, "dwu_group_size"),
        (DistributedFusedLAMB, {"param_order": [0, 0]}, "param_order"),
        (DistributedSparseOptimizer, {"scheme": "oktop"}, "oktopk"),
        (DistributedSparseOptimizer, {"warmup": 3}, "warmup_steps"),
        (from_job, {"job": "/no/such/best.json"}, "best.json"),
    ],
)
def test_a_bad_argument_is_refused_by_the_constructor(make, options, words):
    with refused(words):
        make(network().parameters(), **options)


def test_parameters_that_cannot_be_trained_are_named():
    with refused("parameter table.weight is a torch.float64"):
        DistributedFusedAdam(network().double().named_parameters())
    with refused("on meta"):
        DistributedFusedAdam(network("meta").parameters())
    weight = nn.Parameter(torch.ones(3))
    with refused("shares its memory"):
        DistributedFusedAdam([weight, nn.Parameter(weight.data)])
    table = nn.Embedding(5, 3, sparse=True)
    optimizer = DistributedFusedAdam(table.parameters())
    table(torch.tensor([1])).sum().backward()
    with refused("sparse=False"):
        optimizer.step()


def disagree():
    with refused(r"rank 2 has parameter 0 \(torch.float32 \[4, 3\].*where rank 0 has .*\[3, 4\]"):
        DistributedFusedAdam([nn.Parameter(torch.ones((4, 3) if own_rank() == 2 else (3, 4)))])
    with refused("rank 1 has overlap_param_sync=True"):
        DistributedFusedAdam(network().parameters(), overlap_param_sync=own_rank() == 1)
    with refused("rank 1 has .*lr=0.002"):
        DistributedFusedAdam(network().parameters(), lr=0.001 * (1 + own_rank()))
    model = network()
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS)
    train(model, optimizer, range(2))
    with refused("rank 1 has a call of step, where rank 0 has a call of clip_grad_norm"):
        train(model, optimizer, [2], clip=1.0 if own_rank() == 0 else None)
    optimizer.param_groups[0]["lr"] = own_rank()
    with refused("rank 1 has .*lr=1.0"):
        train(model, optimizer, [2])
    optimizer.param_groups[0]["lr"] = NUMBERS["lr"]
    assert_same_weights(train(model, optimizer, [2]), adamw_trained(range(3)))


def test_ranks_that_disagree_all_get_the_error():
    on_ranks(3, disagree)


def wrap():
    from torch.distributed.fsdp import fully_shard

    wrapped = nn.parallel.DistributedDataParallel(network())
    with refused("DistributedDataParallel"):
        DistributedFusedAdam(wrapped.parameters())
    with refused("FSDP"):
        DistributedFusedAdam(fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,))).parameters())
    model = network()
    optimizer = DistributedFusedAdam(model.parameters())
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    with refused("DistributedDataParallel"):
        train(wrapped, optimizer, [0])


def test_a_wrapped_model_is_refused():
    on_ranks(2, wrap)


def edit_gradients():
    for edit in (
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e9),
        lambda model: model.table.weight.grad.data.mul_(2),
    ):
        model = network()
        optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS)
        loss_of(model, 0).backward()
        if own_rank() == 1:
            edit(model)
        with refused("gradient of parameter 0 was changed.*clip_grad_norm"):
            optimizer.step()
    for step in range(4):
        optimizer.zero_grad()
        with optimizer.no_sync():
            (2 * loss_of(model, step)).backward()
        for weight in (weight for weight in model.parameters() if weight.grad is not None):
            weight.grad /= 2
        optimizer.step()
    assert_same_weights(model, adamw_trained(range(4)))


def test_clipping_each_rank_s_own_gradient_by_mistake_is_refused():
    on_ranks(2, edit_gradients)


@parts_early
def lose_a_peer(device, dies, folder):
    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), **TINY_BUCKETS, timeout=60 if dies or device == "cuda" else 5)
    train(model, optimizer, range(2))
    dist.barrier()
    if own_rank() == 1:
        while not dies and not (folder / "gave up").exists():
            time.sleep(0.05)
        os._exit(0)
    with pytest.raises(stepcast.MachineError) as caught:
        train(model, optimizer, range(2, 4))
    (folder / "gave up").touch()
    return str(caught.value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dies", "words"), [(True, "died"), (False, "stalled")])
def test_a_dead_or_stalled_peer_is_an_error(dies, words, device, tmp_path):
    assert words in on_ranks(2, lose_a_peer, device, dies, tmp_path)[0]


def let_go():
    model = network()
    optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, **TINY_BUCKETS, overlap_param_sync=True)
    train(model, optimizer, range(4))
    engine = weakref.ref(optimizer._driver.engines[0])
    del optimizer
    for thread in threading.enumerate():
        if thread.name == "stepcast courier":
            thread.join(60)
    gc.collect()
    assert engine() is None
    assert not model.table.weight._post_accumulate_grad_hooks
    assert_same_weights(model, adamw_trained(range(4)))


def test_a_deleted_optimizer_leaves_whole_weights_and_nothing_else():
    on_ranks(2, let_go)


ENDS_AT_ONCE = """
import torch, stepcast.torch
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(300, 300)
optimizer = stepcast.torch.DistributedFusedAdam(model.parameters(), bucket_cap_mb=0.01, overlap_param_sync=True)
expected = model.weight.detach() - 0.004
for _ in range(4):
    model(torch.ones(300)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
if torch.distributed.get_rank() == 0:
    print("whole" if torch.allclose(model.weight, expected, atol=1e-6) else "")
"""


def test_a_program_under_torchrun_may_end_while_gathers_run(tmp_path):
    (tmp_path / "train.py").write_text(ENDS_AT_ONCE)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*launcher, "--nproc-per-node=2", tmp_path / "train.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "whole\n"), done.stderr


def without_gloo():
    from unittest import mock

    model = network()
    dist.new_group([0])
    # As a group with NCCL alone says, which makes the hosts open a gloo group of their own.
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        optimizer = DistributedFusedAdam(model.parameters(), **NUMBERS, timeout=60)
    assert_same_weights(train(model, optimizer, range(3)), adamw_trained(range(3)))


def test_hosts_find_each_other_where_the_group_has_no_gloo():
    on_ranks(2, without_gloo)
