"""The commands that need a device or a display. Each keyword is the flag of that name."""

from collections.abc import Iterable
from typing import Literal

from stepcast._calls import Result, spawn
from stepcast._commands import Backend
from stepcast._progress import Progress
from stepcast._request import Path, Request, Settings, Source


def run(
    *job: Source,
    cluster: Source | None = None,
    gpus: int | None = None,
    settings: Settings | None = None,
    steps: int | None = None,
    weights: Path | None = None,
    gradients: Path | None = None,
    save: Path | None = None,
    resume: Path | None = None,
    drop_state: bool = False,
    overwrite: bool = False,
    trace: Path | None = None,
    seed: int | None = None,
    no_load: bool = False,
    loss_scale_window: int | None = None,
    backend: Backend | None = None,
    ranks: int | None = None,
    timeout: float | None = None,
    progress: Progress = True,
) -> Result:
    """Executes the job on this machine's GPUs or CPUs."""
    request = Request(
        "run",
        job,
        settings,
        cluster=cluster,
        gpus=gpus,
        steps=steps,
        weights=weights,
        gradients=gradients,
        save=save,
        resume=resume,
        drop_state=drop_state,
        overwrite=overwrite,
        trace=trace,
        seed=seed,
        no_load=no_load,
        loss_scale_window=loss_scale_window,
        backend=backend,
        ranks=ranks,
        timeout=timeout,
    )
    return spawn(request, progress)


def validate(
    *job: Source,
    cluster: Source | None = None,
    gpus: int | None = None,
    settings: Settings | None = None,
    tolerance: float | None = None,
    candidates: int | None = None,
    time_budget: float | None = None,
    rehearse: bool = False,
    steps: int | None = None,
    weights: Path | None = None,
    gradients: Path | None = None,
    save: Path | None = None,
    resume: Path | None = None,
    drop_state: bool = False,
    overwrite: bool = False,
    trace: Path | None = None,
    seed: int | None = None,
    backend: Backend | None = None,
    ranks: int | None = None,
    timeout: float | None = None,
    progress: Progress = True,
) -> Result:
    """Holds predictions against measured steps. A miss is a CheckFailure, whose `result` has the measurements."""
    request = Request(
        "validate",
        job,
        settings,
        cluster=cluster,
        gpus=gpus,
        tolerance=tolerance,
        candidates=candidates,
        time_budget=time_budget,
        rehearse=rehearse,
        steps=steps,
        weights=weights,
        gradients=gradients,
        save=save,
        resume=resume,
        drop_state=drop_state,
        overwrite=overwrite,
        trace=trace,
        seed=seed,
        backend=backend,
        ranks=ranks,
        timeout=timeout,
    )
    return spawn(request, progress)


def view(
    *files: Source,
    cluster: Source | None = None,
    gpus: int | None = None,
    settings: Settings | None = None,
    compare: Path | Iterable[Path] | None = None,
    screenshot: Path | None = None,
    tab: Literal["timeline", "compare", "tune", "layout", "cluster"] | None = None,
) -> Result:
    """Opens the desktop viewer on jobs or traces, and returns what it showed when it was closed."""
    return spawn(
        Request("view", files, settings, cluster=cluster, gpus=gpus, compare=compare, screenshot=screenshot, tab=tab)
    )
