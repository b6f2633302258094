"""What a program checks as it runs, and how it learns the sizes that depend on values."""

from typing import Any

from .errors import GuardFailure


def check(value: Any, expected: Any, reason: str) -> None:
    if value != expected:
        raise GuardFailure(reason)


def check_slice(whole: int, length: int, start: int, end: int | None, step: int) -> None:
    check(len(range(whole)[start:end:step]), length, "a slice has another length at these sizes")


def bind(sizes: list[Any], symbol: int, value: int) -> None:
    sizes[symbol] = value


class _Sizes:
    """Stands for the list of a call's sizes among a node's arguments."""

    def __repr__(self) -> str:
        return "n"


SIZES: Any = _Sizes()
