"""Sources and sinks by their class names, `Read` and `Write`, and what a new one is made of."""

from typing import Any

from shardmill.installation import public_name

_MODULES = {
    "Read": "pipelines.ptransforms.read",
    "Write": "pipelines.ptransforms.write",
    "Source": "io_connectors.source",
    "Survey": "io_connectors.source",
    "Origin": "chunks",
    "conform": "io_connectors.columns",
    "Sink": "io_connectors.format",
    "ShardWriter": "io_connectors.format",
    "DamagedRow": "io_connectors.format",
}


def __getattr__(name: str) -> Any:
    """Loads a name on first use, because the PTransforms need Beam."""
    if name in _MODULES:
        module = _MODULES[name]
        # A plugin's module, which a dataset may name, imports the others.
        return public_name(__name__, name, module, not module.startswith("pipelines."))
    if name[:1].isupper():
        from shardmill.io_connectors.format import SINKS
        from shardmill.io_connectors.source import SOURCES

        if found := SOURCES.by_class_name(name) or SINKS.by_class_name(name):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
