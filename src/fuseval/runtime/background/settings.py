"""The state of the process that a call depends on, and that a worker therefore takes over with each submission."""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]  # a module's own function, so that it is pickled by name


def _set_path(path: list[str]) -> None:
    sys.path[:] = path


def _our_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith("FUSEVAL_")}


def _set_our_variables(variables: dict[str, str]) -> None:
    for name in _our_variables():
        del os.environ[name]
    os.environ.update(variables)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(determinism: tuple[bool, bool]) -> None:
    if determinism != _determinism():  # the setter imports Inductor
        enabled, warn_only = determinism
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _flag_owner(path: str) -> Any:
    owner = torch.backends
    for name in path.split(".")[:-1]:
        owner = getattr(owner, name)
    return owner


# Once a program has used `fp32_precision`, torch refuses to read the flags that it replaces.
_PRECISIONS = (
    ["cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision", "mkldnn.matmul.fp32_precision"]
    if hasattr(torch.backends, "fp32_precision")
    else ["cuda.matmul.allow_tf32", "cudnn.allow_tf32"]
)
_FLAGS = [*_PRECISIONS, "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"]


def _flags() -> dict[str, Any]:
    return {path: getattr(_flag_owner(path), path.rpartition(".")[2]) for path in _FLAGS}


def _set_flags(flags: dict[str, Any]) -> None:
    for path, present in _flags().items():
        if flags[path] != present:
            setattr(_flag_owner(path), path.rpartition(".")[2], flags[path])


# These decide what can be imported, so they are applied before anything of the user's is unpickled.
SEARCH_PATHS = [Setting(lambda: list(sys.path), _set_path), Setting(os.getcwd, os.chdir)]
# A module with state of its own, such as a registry, appends to this list.
SETTINGS = [
    Setting(_our_variables, _set_our_variables),
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    Setting(_determinism, _set_determinism),
    Setting(_flags, _set_flags),
]

Values = list[tuple[Callable[[Any], Any], Any]]


def captured(settings: list[Setting]) -> Values:
    return [(setting.write, setting.read()) for setting in settings]


def apply(values: Values) -> None:
    for write, value in values:
        write(value)
