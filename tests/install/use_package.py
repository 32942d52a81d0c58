"""What a user does after `pip install`. scripts/install-check runs it in an empty folder."""

import subprocess
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import stepcast

JOB = {
    "model": {"layers": 2, "hidden": 64, "heads": 4, "vocab": 128, "seq": 16},
    "cluster": {"topology": "dgx-a100", "gpus": 2},
}
PACKAGE = Path(stepcast.__file__).parent


def output_of(*words):
    return subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def import_milliseconds():
    program = "from time import process_time as now; start = now(); import stepcast; print(now() - start)"
    return 1000 * float(output_of(sys.executable, "-c", program))


def simulate():
    assert PACKAGE.is_relative_to(sys.prefix) and (PACKAGE / "py.typed").exists()
    assert version("stepcast") == stepcast.__version__
    best = stepcast.tune(JOB, output="best.json")["recommended"]
    assert stepcast.simulate(best["job"])["step_seconds"] == best["step_seconds"] > 0
    assert "<canvas" in stepcast.timeline("best.json").html
    assert "a step takes" in output_of(Path(sys.prefix, "bin/stepcast"), "simulate", "best.json")
    print(f"import stepcast: {min(import_milliseconds() for _ in range(10)):.1f} ms of processor time, the least of 10")


def execute():
    stepcast.run(JOB, backend="cpu", steps=2, save="state.safetensors")
    assert Path("state.safetensors").exists()
    try:
        stepcast.validate(JOB, backend="cpu", steps=1, candidates=1, time_budget=0.1)
    except stepcast.CheckFailure as failure:
        assert failure.result["failures"]
    assert Path("validate.json").exists()


def use_several_ranks():
    stepcast.run(JOB, backend="cpu", ranks=2, steps=2, save="two.safetensors")
    assert Path("two.safetensors").exists()


def view():
    stepcast.view(JOB, screenshot="window.png")
    assert Path("window.png").exists()


def train():
    import torch
    from stepcast.torch import DistributedFusedAdam

    def trained(optimizer_type):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 4)
        optimizer = optimizer_type(model.parameters(), lr=0.01, weight_decay=0.1)
        for _ in range(5):
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(trained(DistributedFusedAdam), trained(torch.optim.AdamW))


warnings.simplefilter("ignore", stepcast.StepcastWarning)
for name in sys.argv[1:]:
    globals()[name]()
    print(f"{name}: works")
