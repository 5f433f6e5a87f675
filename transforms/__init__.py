"""Ops and row steps by their class names, `Fit` and `Apply`, and what a new one is made of."""

from typing import Any

from shardmill.installation import public_name

_MODULES = {
    "Apply": "pipelines.ptransforms.features",
    "Fit": "pipelines.ptransforms.features",
    "ArrowOp": "transforms.op",
    "GraphOp": "transforms.op",
    "Result": "transforms.op",
    "ValueType": "transforms.op",
    "RowStep": "transforms.rows.steps",
}


def __getattr__(name: str) -> Any:
    """Loads a name on first use, because the PTransforms need Beam."""
    if name in _MODULES:
        module = _MODULES[name]
        # A plugin's module, which a dataset may name, imports the others.
        return public_name(__name__, name, module, not module.startswith("pipelines."))
    if name[:1].isupper():
        from shardmill.transforms.op import OPS
        from shardmill.transforms.rows.steps import ROW_STEPS

        if found := OPS.by_class_name(name) or ROW_STEPS.by_class_name(name):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
