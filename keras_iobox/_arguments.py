"""Argument checks, so that every message has the same three parts."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real


def check_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )


def check_between(name: str, value: object, low: float, high: float) -> None:
    """Accept `low <= value < high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) < high:
        raise ValueError(
            f"`{name}` must be a number from {low} up to, but not including, {high}. "
            f"Received: {name}={value!r}"
        )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")


def list_reasons(skipped: Mapping[str, str]) -> str:
    """A line for each name, to end a message with."""
    return "".join(f"\n  {name}: {reason}" for name, reason in skipped.items())
