"""The sparse schemes, as an optimizer and as DDP's hook."""

import pytest
from ranks import DEVICES, on_ranks, own_rank, rank_count
from small_model import NUMBERS, adamw_trained, assert_same_weights, loss_of, network, train

import torch
from stepcast.torch import DistributedSparseOptimizer, SparseHookState, sparse_hook
from torch import nn

pytestmark = pytest.mark.parametrize("device", DEVICES)
SCHEMES = ["topkA", "topkA2", "topkAopt", "gaussiank", "gtopk", "topkSA", "gaussiankSA", "oktopk"]


def gradient(step, rank, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(100 * step + rank))


def conserve(device, saved, first_ranks):
    """Under plain SGD, the weights' change and the mean residual add up to all the mean gradients."""
    states = {}
    for scheme in SCHEMES:
        weights = [nn.Parameter(torch.zeros(size, device=device)) for size in (700, 1300)]
        optimizer = DistributedSparseOptimizer(weights, 1.0, scheme=scheme, density=0.01, update="sgd", warmup_steps=0)
        legs = [(range(4), first_ranks), (range(4, 8), rank_count())][: 2 if saved else 1]
        if saved:
            for weight, value in zip(weights, saved[scheme][0], strict=True):
                weight.data.copy_(value)
            optimizer.load_state_dict(saved[scheme][1])
        scaler = torch.amp.GradScaler(device, init_scale=4, growth_interval=1)
        for step in legs[-1][0]:
            optimizer.zero_grad()
            for _ in range(1 + step % 2):
                loss = torch.cat(weights) @ gradient(step, own_rank(), 2000).to(device) / (1 + step % 2)
                (scaler.scale(loss) if saved else loss).backward()
            scaler.step(optimizer) if saved else optimizer.step()
            if saved:
                scaler.update()
        state = optimizer.state_dict()
        residual = torch.cat([state["state"][index]["residual"] for index in (0, 1)])
        total = sum(
            gradient(step, rank, 2000) / ranks for steps, ranks in legs for step in steps for rank in range(ranks)
        )
        torch.testing.assert_close(residual - torch.cat(weights).detach().cpu(), total, rtol=0, atol=1e-4)
        assert 0 < torch.cat(weights).count_nonzero() < 1500
        states[scheme] = ([weight.detach() for weight in weights], state)
    return states


def test_no_gradient_is_lost_across_ranks_checkpoints_and_loss_scales(device):
    saved = on_ranks(3, conserve, device, None, 3)[0]
    on_ranks(2, conserve, device, saved, 3)


def warm_up(device):
    model = network(device)
    optimizer = DistributedSparseOptimizer(model.parameters(), **NUMBERS, warmup_steps=2, merge_elements=500)
    assert_same_weights(train(model, optimizer, range(2)), adamw_trained(range(2), device))
    train(model, optimizer, range(2, 4))
    with pytest.raises(AssertionError):
        assert_same_weights(model, adamw_trained(range(4), device))
    return model.state_dict()


def test_the_warm_up_is_dense_and_the_ranks_stay_equal(device):
    first, second = on_ranks(2, warm_up, device)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def hooked(device):
    def run(options):
        model = nn.parallel.DistributedDataParallel(network(device), bucket_cap_mb=0.001, find_unused_parameters=True)
        scaler = torch.amp.GradScaler(device, init_scale=4, growth_interval=1)
        if options:
            model.register_comm_hook(SparseHookState(grad_scaler=scaler, warmup_steps=0, **options), sparse_hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (float("inf") if step == 3 and own_rank() else 1)).backward()
            sent = sum(int(weight.grad.count_nonzero()) for weight in model.parameters() if weight.grad is not None)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 64
        return model, sent

    assert_same_weights(run({"scheme": "topkA", "density": 1})[0], run({})[0])
    assert 0 < run({"scheme": "gtopk", "density": 0.01})[1] <= 25


def test_the_hook_is_ddp_s_mean_at_full_density_and_sparse_below(device):
    on_ranks(2, hooked, device)
