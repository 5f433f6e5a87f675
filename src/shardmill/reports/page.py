"""Fills the templates with a report, to make one page that loads nothing."""

import base64
import functools
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from shardmill import storage
from shardmill.errors import UsageError, printable
from shardmill.reports.model import DatasetReport
from shardmill.reports.profiles import Histogram
from shardmill.units import count_of, format_size

_WIDTH, _HEIGHT = 240, 60
_HEAD_BYTES = 1 << 15


def render(report: DatasetReport) -> str:
    files = resources.files("shardmill.reports") / "templates"
    script = (files / "page.js").read_text("utf-8")
    flags: dict[str | None, dict[str, None]] = {}
    for each in report.warnings:
        if not each.variant:
            flags.setdefault(each.feature, {})[each.kind] = None
    compared = {each.feature for each in report.drift}
    return template("page.html").render(
        report=report,
        anchors={name: f"f{number}" for number, name in enumerate(report.features)},
        flags=flags,
        varied=dict.fromkeys(name for each in report.variants.values() for name in each.features),
        drift=sorted(report.drift, key=lambda each: (not each.is_drift, -abs(each.value))),
        not_compared=[name for name in report.features if name not in compared],
        style=(files / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def page_path(path: str | os.PathLike[str], flag: str = "") -> str:
    """Refuses one at which a page would replace something else."""
    target = storage.resolve(os.fspath(path), os.getcwd())
    if storage.is_folder(target):
        raise UsageError(f"{flag}{storage.shown(target)} is a folder. Name a file, such as a.html.")
    if storage.size_of(target):
        with storage.open_read(target) as file:
            if not _is_report(file.read(_HEAD_BYTES)):
                raise UsageError(
                    f"{flag}{storage.shown(target)} exists, and is not an earlier report. Name "
                    "another file, or delete that one."
                )
    return target


def _is_report(start: bytes) -> bool:
    """Whether a file that starts so is a page that `render` made."""
    return start.startswith(b"<!doctype html>") and " · shardmill</title>".encode() in start


@functools.cache
def template(name: str) -> Any:
    # Other commands import this module, and should not wait for Jinja.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardmill.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(WIDTH=_WIDTH, HEIGHT=_HEIGHT, count_of=count_of)
    environment.filters.update(
        commas="{:,}".format,
        percent=lambda share, digits=1: f"{share:.{digits}%}",
        size=format_size,
        number=_number,
        statistics=_statistics,
        axis_ends=_axis_ends,
        bars_path=_bars_path,
        curve_points=_curve_points,
    )
    return environment.get_template(name)


def _without_control_characters(value: object) -> object:
    """Escaping for HTML leaves in those that hide text or reverse it."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text and not str(value).isprintable() else value


def _number(value: float) -> str:
    is_whole = abs(value) < 1e12 and (value == round(value) or abs(value) >= 1000)
    return f"{round(value):,}" if is_whole else f"{value:.4g}"


def _statistics(values: Mapping[str, float]) -> str:
    return " · ".join(
        f"{key} {value:.1%}" if key == "coverage" else f"{key} {_number(value)}"
        for key, value in values.items()
    )


def _axis_ends(histogram: Histogram) -> tuple[float, float]:
    """Where each bin is one whole number, the axis shows the numbers and not the bins' edges."""
    low, high = histogram.edges[0], histogram.edges[-1]
    has_unit_bins = histogram.edges[1] - low == 1 and high - low == len(histogram.counts)
    return (low + 0.5, high - 0.5) if has_unit_bins and histogram.min != low else (low, high)


def _bars_path(histogram: Histogram) -> str:
    step, tallest, path = _WIDTH / len(histogram.counts), max(*histogram.counts, 1), []
    width = min(step * 0.88, 40)
    for place, count in enumerate(histogram.counts):
        if count:
            height, left = max(count / tallest * _HEIGHT, 1), (place + 0.5) * step - width / 2
            path.append(f"M{left:.1f} {_HEIGHT}v-{height:.1f}h{width:.1f}V{_HEIGHT}z")
    return "".join(path)


def _curve_points(points: Sequence[tuple[int, float]]) -> str:
    span = math.log(points[-1][0]) or 1
    return "L".join(
        f"{math.log(size) / span * _WIDTH:.1f} {(1 - share) * _HEIGHT:.1f}"
        for size, share in points
    )
