"""The step that keeps the texts of some languages, as CLD2 tells them."""

import functools
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field

from shardmill.errors import RecipeError, did_you_mean, quote
from shardmill.options import OneOrMore
from shardmill.transforms.rows.text_filter import TextFilter

_UNKNOWN, _MIXED = "unknown", "mixed"
_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh", "un": _UNKNOWN, "xxx": _UNKNOWN}
_NONCHARACTERS = "".join(rf"\x{{{plane:X}FFFE}}\x{{{plane:X}FFFF}}" for plane in range(17))
# CLD2 refuses a text with one of these.
_REFUSED = rf"[\x00-\x08\x0b\x0e-\x1f\x7f-\x{{9f}}\x{{FDD0}}-\x{{FDEF}}{_NONCHARACTERS}]"


def _cld2() -> Any:
    try:
        import pycld2
    except ModuleNotFoundError:
        raise RecipeError(
            "language needs the package pycld2, which has no wheel for this machine. With a C++ "
            "compiler at hand, install it with `pip install pycld2`."
        ) from None
    return pycld2


@functools.cache
def _languages() -> dict[str, str]:
    """The codes by name."""
    known = _cld2().LANGUAGES
    return {n.lower(): _CODES.get(c, c) for n, c in known if n in _cld2().DETECTED_LANGUAGES}


def _known_codes(codes: tuple[str, ...]) -> tuple[str, ...]:
    known = _languages()
    for code in (code for code in codes if code not in (*known.values(), _UNKNOWN)):
        meant = known.get(code.lower())
        advice = f" Did you mean {quote(meant)}?" if meant else did_you_mean(code, known.values())
        raise ValueError(f"no language {quote(code)}. Give ISO 639-1 codes, such as en.{advice}")
    return codes


class Language(TextFilter):
    """Keeps the rows whose text is in one of some languages. Others are counted by language.

    It uses CLD2, whose model for about 160 languages is in the package `pycld2`. That has no wheel
    for Linux on ARM, where you must install it yourself. A dropped row is counted under its main
    language, or as `mixed` if that is one to keep. Texts of a few words often get the wrong
    language.
    """

    name = "language"

    keep: Annotated[OneOrMore, AfterValidator(_known_codes)]
    """ISO 639-1 codes. `unknown` keeps texts that show no language, such as nulls and numbers."""
    min_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """How much of a text's letters must be in those languages."""

    def verdicts(self, texts: pa.Array) -> pa.Array:
        texts = pc.replace_substring_regex(texts.fill_null(""), _REFUSED, " ")
        detect = functools.partial(_cld2().detect, isPlainText=True, bestEffort=True)
        found = (detect(text)[2] for text in texts.cast(pa.large_binary()).to_pylist())
        return pa.array(map(self._verdict, found), pa.string(), size=len(texts))

    def _verdict(self, found: list[tuple[str, str, int, float]]) -> str | None:
        """`found` has the three commonest languages, each with its percentage."""
        shares = [(_CODES.get(code, code), share) for _, code, share, _ in found]
        first, total = shares[0][0], sum(share for _, share in shares)
        if first == _UNKNOWN or not total:
            return None if _UNKNOWN in self.keep else _UNKNOWN
        if sum(share for code, share in shares if code in self.keep) / total >= self.min_share:
            return None
        return _MIXED if first in self.keep else first
