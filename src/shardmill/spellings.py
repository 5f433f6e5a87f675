"""Finds a class that is spelled in two ways, which a vocabulary would take for two classes."""

from collections.abc import Callable, Collection

from shardmill.errors import quote

_OPS: dict[str, Callable[[str], str]] = {
    "trim": str.strip,
    "lowercase": str.lower,
    "{regex_replace: {pattern: '[.]$'}}": lambda text: text.removesuffix("."),
}


def two_spellings(classes: Collection[str]) -> str | None:
    """A warning that shows one such pair among distinct values, and the ops that unite all."""
    united: dict[str, list[str]] = {}
    for each in classes:
        united.setdefault(_after(_OPS, each), []).append(each)
    if not (pair := next((own[:2] for own in united.values() if own[1:]), None)):
        return None
    needed = [
        op
        for op in _OPS
        if len({_after(_OPS.keys() - {op}, each) for each in classes}) > len(united)
    ]
    return (
        f"{' and '.join(map(quote, pair))} count as two classes. If they mean the same, put "
        f"[{', '.join(needed)}] just before the op label or vocabulary."
    )


def _after(ops: Collection[str], text: str) -> str:
    for op, apply in _OPS.items():
        text = apply(text) if op in ops else text
    return text
