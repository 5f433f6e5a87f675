"""Draws docs/images/speed.svg from what `building` last measured at scales 1 and 10."""

import json
from html import escape
from pathlib import Path

from benchmarks.measuring import WORK

TARGET = Path(__file__).resolve().parents[1] / "docs" / "images" / "speed.svg"
LABELS, PANEL, ROW = 330, 300, 44


def text(x, y, words, more=""):
    return f'<text x="{x:.0f}" y="{y}" {more}>{escape(words.replace("`", ""))}</text>'


def panel(left, title, rows):
    """The slower of each pair gets the whole width."""
    yield text(left, 22, title, 'font-weight="bold"')
    for number, row in enumerate(rows):
        times = [float(row[key].split()[0]) for key in ("Its time", "shardmill")]
        for place, (seconds, colour) in enumerate(zip(times, ("#9aa4b1", "#1f6feb"), strict=True)):
            top, width = 36 + ROW * number + 17 * place, (PANEL - 110) * seconds / max(times)
            yield f'<rect x="{left}" y="{top}" width="{width:.0f}" height="15" fill="{colour}"/>'
            yield text(
                left + width + 5, top + 12, f"{seconds:g} s" + f", {row['Faster by']}" * place
            )


def main():
    usual, large = (json.loads((WORK / f"building-{n}.json").read_text()) for n in (1, 10))
    parts = [*panel(LABELS, "Usual size", usual), *panel(LABELS + PANEL, "Ten times", large)]
    for number, row in enumerate(usual):
        top, workload = 48 + ROW * number, row["Workload"]
        parts.append(text(10, top + 8, workload, 'font-weight="bold"'))
        for place, name in enumerate((row["Peer"], "shardmill")):
            parts.append(text(LABELS - 6, top + 17 * place, name, 'text-anchor="end"'))
    size = f'width="{LABELS + 2 * PANEL}" height="{36 + ROW * len(usual)}"'
    font = 'font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}><rect {size} fill="#fff"/>'
    TARGET.write_text("\n".join([start, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
