"""shardmill turns raw data into training data.

Names load on first use, so that importing the package costs nothing.
"""

from typing import TYPE_CHECKING, Any

from shardmill.errors import (
    DataError,
    DatasetError,
    RecipeError,
    ShardmillError,
    StorageError,
    UsageError,
)
from shardmill.version import VERSION as __version__

if TYPE_CHECKING:
    from shardmill.io_connectors.output import Output
    from shardmill.io_connectors.savers.binary import BinarySaver
    from shardmill.io_connectors.savers.saver import BaseSaver
    from shardmill.io_connectors.savers.tar import TarSaver
    from shardmill.io_connectors.savers.tfrecord import TFRecordSaver
    from shardmill.loader.batches import Batches
    from shardmill.loader.dataset import Dataset, mix
    from shardmill.loader.iterator import LoaderIterator
    from shardmill.loader.open import open
    from shardmill.loader.source_stream import stream
    from shardmill.pipelines.build import build, fit
    from shardmill.pipelines.copy import merge, reshard, split
    from shardmill.pipelines.index import index
    from shardmill.pipelines.result import BuildResult
    from shardmill.recipe.model import Recipe
    from shardmill.reports.diff import diff
    from shardmill.reports.preview import preview
    from shardmill.reports.report import report
    from shardmill.serving.transform import Transform, load_transform
    from shardmill.transforms.feature import Feature
    from shardmill.transforms.rows.split import Split

_MODULES = {
    "BaseSaver": "io_connectors.savers.saver",
    "BinarySaver": "io_connectors.savers.binary",
    "TFRecordSaver": "io_connectors.savers.tfrecord",
    "TarSaver": "io_connectors.savers.tar",
    "index": "pipelines.index",
    "merge": "pipelines.copy",
    "reshard": "pipelines.copy",
    "split": "pipelines.copy",
    "Batches": "loader.batches",
    "LoaderIterator": "loader.iterator",
    "mix": "loader.dataset",
    "BuildResult": "pipelines.result",
    "Dataset": "loader.dataset",
    "Feature": "transforms.feature",
    "Output": "io_connectors.output",
    "Recipe": "recipe.model",
    "Split": "transforms.rows.split",
    "build": "pipelines.build",
    "fit": "pipelines.build",
    "Transform": "serving.transform",
    "load_transform": "serving.transform",
    "stream": "loader.source_stream",
    "open": "loader.open",
    "diff": "reports.diff",
    "preview": "reports.preview",
    "report": "reports.report",
}

_FOR_LOADING = ("Batches", "Dataset", "LoaderIterator", "mix", "open")

__all__ = [
    "BaseSaver",
    "Batches",
    "BinarySaver",
    "BuildResult",
    "DataError",
    "Dataset",
    "DatasetError",
    "Feature",
    "LoaderIterator",
    "Output",
    "Recipe",
    "RecipeError",
    "ShardmillError",
    "Split",
    "StorageError",
    "TFRecordSaver",
    "TarSaver",
    "Transform",
    "UsageError",
    "__version__",
    "build",
    "diff",
    "fit",
    "index",
    "load_transform",
    "merge",
    "mix",
    "open",
    "preview",
    "report",
    "reshard",
    "split",
    "stream",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    from shardmill.installation import public_name

    return public_name(__name__, name, _MODULES[name], name in _FOR_LOADING)


def __dir__() -> list[str]:
    return __all__
