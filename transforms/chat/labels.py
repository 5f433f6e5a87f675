"""Finds the ids of a text's spans, without the offsets that `tokenizers` no longer gives."""

import operator
from collections.abc import Sequence

from shardmill.arrow.padding import NO_CLASS
from shardmill.limits import MAX_ROW_BYTES
from shardmill.transforms.chat.conversations import BadConversation
from shardmill.transforms.chat.template import Span
from shardmill.transforms.pretrained import Encoder


def labels_of(encoder: Encoder, text: str, ids: list[int], spans: Sequence[Span]) -> list[int]:
    """Each id whose text reaches into a span is a label.

    It encodes the text up to a place, and compares. It starts from the last end mark that is an
    added token, since no token reaches across one.
    """
    labels, base, first, encoded = [NO_CLASS] * len(ids), 0, 0, 0
    for start, end in (span for span in spans if span[0] < span[1]):
        if (encoded := encoded + end - base) > MAX_ROW_BYTES:
            raise BadConversation(
                "has too many turns for a template whose end mark is no special token\nDivide it"
            )
        low, _ = _end_of(encoder, text[base:start], ids, first)
        _, high = _end_of(encoder, text[base:end], ids, first)
        labels[low:high] = ids[low:high]
        last = (high and encoder.token_of(ids[high - 1])) or ""
        if last in encoder.added_tokens and text.endswith(last, 0, end):
            base, first = end - len(last), high - 1
    return labels


def _end_of(encoder: Encoder, part: str, ids: list[int], first: int) -> tuple[int, int]:
    """Where a part that starts at an id ends: without any token that reaches beyond it, and with.

    Alone, its last characters may have other tokens than they have in the whole text.
    """
    alone = encoder.encode(part)
    if alone == (within := ids[first : (end := first + len(alone))]):
        return end, end
    end = first + [*map(operator.eq, alone, within), False].index(False)
    left = sum(len(encoder.token_of(each) or "") for each in alone[end - first :])
    while left > 0 and end < len(ids):
        left, end = left - len(encoder.token_of(ids[end]) or ""), end + 1
    return end - (left < 0), end
