"""Why a call is not compiled."""

import os


class Unsupported(Exception):
    """The call can't be compiled. The message says why, and where in the user's code."""


class LazyInit(Unsupported):
    """The call changes the model. It may only be setting itself up, and be stateless after a real call."""


class GuardFailure(Unsupported):
    """A program does not hold for these inputs."""


class ModelError(Unsupported):
    """The model raised while it was traced. If the fault is its own, the plain call raises it again."""


def describe(error: BaseException) -> str:
    """The cause in one line."""
    lines = str(error).strip().splitlines() or [""]
    if isinstance(error, Unsupported):
        return lines[0]
    # TorchScript puts the cause last.
    return f"{type(error).__name__}: {lines[-1] if 'TorchScript' in lines[0] else lines[0]}"


def strict() -> bool:
    """Whether a fault of the compiler is raised, where it would otherwise only cost an optimization."""
    return os.environ.get("FUSEVAL_STRICT") == "1"
