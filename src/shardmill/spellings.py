"""Finds a class that is spelled in two ways, which a vocabulary would take for two classes."""

from collections.abc import Callable, Collection, Iterable

from shardmill.errors import quote

_OPS: dict[str, Callable[[str], str]] = {
    "trim": str.strip,
    "lowercase": str.lower,
    "{regex_replace: {pattern: '[.]$'}}": lambda text: text.removesuffix("."),
}


def two_spellings(classes: Iterable[str]) -> str | None:
    """A warning about the first such pair among distinct values, with the ops that unite it."""
    seen: dict[str, str] = {}
    for each in classes:
        if (other := seen.setdefault(_after(_OPS, each), each)) != each:
            needed = [
                op for op in _OPS if _after(rest := _OPS.keys() - {op}, each) != _after(rest, other)
            ]
            return (
                f"{quote(other)} and {quote(each)} count as two classes. If they mean the same, "
                f"start its ops with [{', '.join(needed)}]."
            )
    return None


def _after(ops: Collection[str], text: str) -> str:
    for op, apply in _OPS.items():
        text = apply(text) if op in ops else text
    return text
