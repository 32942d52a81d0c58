"""Megatron-LM's own parser and checks, run without a GPU."""

import argparse
import contextlib
import dataclasses
import functools
import io
import os
import shlex
import types
import warnings
from unittest import mock

from megatron.training import argument_utils, arguments

GPU_GENERATION = {"dgx-a100": 8, "dgx-h100": 9, "dgx-b200": 10}


class Refused(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Command:
    flags: tuple  # Each with its value: "--micro-batch-size 2".
    environment: dict
    gpus: int
    cluster: str

    def script(self):
        exports = "".join(f"export {name}={value}\n" for name, value in self.environment.items())
        launcher = f"torchrun --nnodes {self.gpus // 8} --nproc-per-node 8"
        return f"{exports}{launcher} pretrain_gpt.py {' '.join(self.flags)}\n"

    def advised(self, paste):
        """The command after a user has followed the advice: removed flags go, and new ones come last."""
        names = [flag.split()[0] for flag in self.flags]
        assert set(paste["remove"]) <= set(names), "the advice removes a flag that is not there"
        assert not paste["others"], "the advice has a change that no flag makes"
        kept = [flag for flag, name in zip(self.flags, names, strict=True) if name not in paste["remove"]]
        environment = dict(self.environment)
        for line in paste["exports"]:
            verb, variable = shlex.split(line)
            if verb == "unset":
                del environment[variable]
            else:
                environment.update([variable.split("=")])
        return dataclasses.replace(self, flags=(*kept, *paste["add"]), environment=environment)


@functools.cache
def parser():
    return arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


def start(command):
    """The arguments in force, after `validate_args` and the checks of the run's configuration."""
    major = GPU_GENERATION[command.cluster]
    environment = {**command.environment, "WORLD_SIZE": str(command.gpus), "RANK": "0"}
    printed = io.StringIO()
    own_parser = parser()
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch("sys.argv", ["pretrain_gpt.py", *shlex.split(" ".join(command.flags))]),
        # Building the parser takes longer than all the rest.
        mock.patch.object(arguments, "add_megatron_arguments", lambda _: own_parser),
        # All that the checks ask of the GPU is its generation.
        mock.patch("torch.cuda.get_device_properties", lambda *_: types.SimpleNamespace(major=major)),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (major, 0)),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(printed),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            args = arguments.validate_args(arguments.parse_args())
            argument_utils.pretrain_cfg_container_from_args(args).validate()
        except (AssertionError, ValueError, SystemExit) as error:
            raise Refused(f"{error!r} {printed.getvalue()[-200:]}\n{command.script()}") from error
    return args
