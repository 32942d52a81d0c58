"""Times stepcast.torch's optimizers on one rank, with default arguments, beside torch.optim.AdamW(fused=True).

Usage: torch_step.py [cpu|cuda]. Exits 1 where a target is missed: on a CPU, AdamW's time; on a GPU, a tenth over the
time of a plain copy of the step's bytes, with no allocation and no wait for the device.
"""

import statistics
import sys
import time

import torch
from stepcast.torch import DistributedFusedAdam, DistributedFusedLAMB

ROUNDS = 15
GPU_MARGIN = 1.1
# What the kernels read and write for a bf16 weight: gradient, weight, remainder and moments; and LAMB's two passes.
BYTES_OF_ELEMENT = {DistributedFusedAdam: 26, DistributedFusedLAMB: 22 + 18}


def fused_adamw(weights):
    return torch.optim.AdamW(weights, fused=True, weight_decay=0.01)


def make_step(make, sizes, dtype, device):
    weights = [torch.nn.Parameter(torch.randn(size, dtype=dtype, device=device)) for size in sizes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return (make(weights) if make is fused_adamw else make(weights, weight_decay=0.01)).step


def median_seconds(works, repeats=1, finish=lambda: None):
    """In turns, so that all meet the same disturbances."""
    times = [[] for _ in works]
    for round_number in range(ROUNDS + 2):
        for work, own in zip(works, times, strict=True):
            finish()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            finish()
            if round_number >= 2:
                own.append((time.perf_counter() - start) / repeats)
    return [statistics.median(own) for own in times]


def on_cpu():
    print(f"fp32, {torch.get_num_threads()} threads\n tensors  elements each  stepcast ms  AdamW ms  ratio")
    ratios = []
    for count, size in ((100, 1000), (100, 500_000), (1000, 1000), (1000, 50_000), (10_000, 100), (10_000, 5000)):
        steps = [make_step(make, [size] * count, torch.float32, "cpu") for make in (DistributedFusedAdam, fused_adamw)]
        ours, theirs = median_seconds(steps)
        ratios.append(ours / theirs)
        print(f"{count:8,} {size:14,} {ours * 1e3:12.2f} {theirs * 1e3:9.2f} {ratios[-1]:6.2f}", flush=True)
    return all(ratio <= 1 for ratio in ratios)


def gpt_sizes(layers=24, hidden=2048, vocab=50_304, positions=2048):
    layer = [hidden * width for width in (3 * hidden, hidden, 4 * hidden, 4 * hidden, 3, 1, 4, 1, 1, 1, 1, 1)]
    return [vocab * hidden, positions * hidden, *layer * layers, hidden, hidden]


def is_steady(step):
    """Behind a long kernel, a step that waited for the device would return only after it."""
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(1_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    step()
    return not slept.query() and torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def on_gpu():
    sizes = gpt_sizes()
    source = torch.empty(1 << 31, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    print(f"{torch.cuda.get_device_name()}, {sum(sizes):,} bf16 parameters in {len(sizes)} tensors")
    holds = True
    for make in (*BYTES_OF_ELEMENT, fused_adamw):
        # AdamW has no masters, so fp32 is the type in which it keeps the same precision.
        step = make_step(make, sizes, torch.float32 if make is fused_adamw else torch.bfloat16, "cuda")
        seconds, copy_seconds = median_seconds([step, lambda: target.copy_(source)], 5, torch.cuda.synchronize)
        line = f"{make.__name__:22} {seconds * 1e3:6.2f} ms"
        if make in BYTES_OF_ELEMENT:
            floor = copy_seconds * sum(sizes) * BYTES_OF_ELEMENT[make] / (2 * len(source))
            steady = is_steady(step)
            holds &= seconds <= GPU_MARGIN * floor and steady
            line += f", {seconds / floor:.2f} of a copy's; " + ("steady" if steady else "IT ALLOCATES OR WAITS")
        print(line, flush=True)
        del step
    return holds


if __name__ == "__main__":
    sys.exit(0 if {"cpu": on_cpu, "cuda": on_gpu}[(sys.argv[1:] or ["cpu"])[0]]() else 1)
