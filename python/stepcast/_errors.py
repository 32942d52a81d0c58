"""One exception for each exit status of the command."""

from typing import Any


class Error(Exception):
    """A command failed. `result` holds what it had found by then, with the keys of --json, or None."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result


class CheckFailure(Error):
    """A check failed, or no setting fits."""


class InputError(Error, ValueError):
    """The input is wrong. The message names the place, the problem and the fix."""


class MachineError(Error, RuntimeError):
    """The machine or a peer failed."""


class StepcastWarning(UserWarning):
    """Something may make a result wrong or surprising."""
