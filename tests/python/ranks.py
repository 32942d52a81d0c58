"""Runs a test's body on several processes that share a gloo group."""

import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
LONGEST_SECONDS = 240
SLOW_IMPORTS = [
    "pytest",
    "stepcast.torch",
    "torch.distributed.checkpoint",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
]


def _serve(body, arguments, rank, count, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself")
    if count > 1:
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, timedelta(seconds=LONGEST_SECONDS / 2), count, rank)
    try:
        outcome = {"result": body(*arguments)}
        if count > 1 and getattr(body, "meets_at_end", True):
            dist.barrier()
    except BaseException:
        outcome = {"error": traceback.format_exc()}
    torch.save(outcome, Path(folder, f"rank{rank}"))


def on_ranks(count, body, *arguments):
    """Each rank's result, or None for one that ended without any."""
    context = multiprocessing.get_context("forkserver")
    # Imported once for all ranks of all tests, where each would take seconds.
    context.set_forkserver_preload([name for name in SLOW_IMPORTS if name.partition(".")[0] in sys.modules])
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_serve, args=(body, arguments, rank, count, folder)) for rank in range(count)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(LONGEST_SECONDS)
            process.kill()
        paths = [Path(folder, f"rank{rank}") for rank in range(count)]
        outcomes = [torch.load(path, weights_only=False) if path.exists() else {} for path in paths]
    errors = [f"rank {rank}: {outcome['error']}" for rank, outcome in enumerate(outcomes) if "error" in outcome]
    assert not errors, "\n".join(errors)
    assert [process.exitcode for process in processes] == [0] * count
    return [outcome.get("result") for outcome in outcomes]


def parts_early(body):
    """Marks a body after which the ranks cannot meet."""
    body.meets_at_end = False
    return body


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count():
    return dist.get_world_size() if dist.is_initialized() else 1
