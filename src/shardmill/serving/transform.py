"""Applies a dataset's transform to raw columns, as at inference."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import Array, batch_of
from shardmill.arrow.types import list_depth, type_name
from shardmill.chunks import Chunk
from shardmill.dataset.folder import TRANSFORMS, DatasetFolder
from shardmill.dataset.lock import writing_lock
from shardmill.dataset.manifest import Manifest, StoredFit
from shardmill.dataset.staged import stage
from shardmill.dataset.writer import earlier_manifest, refuse_foreign_files, replace_dataset
from shardmill.display import html_table
from shardmill.errors import DataError, DatasetError, UsageError, did_you_mean, list_names, quote
from shardmill.loader import arguments as check
from shardmill.loader.layout import Layout, as_one_batch, mask_name
from shardmill.pipelines.plan import variant_of
from shardmill.pipelines.processor import Processor
from shardmill.serving.columns import column_names, to_column, to_json_column
from shardmill.serving.export import export, model_inputs
from shardmill.transforms import inline
from shardmill.transforms.feature import kinds_of
from shardmill.transforms.ops.cast import Cast
from shardmill.transforms.ops.categories import Label
from shardmill.transforms.ops.chat import json_columns, takes_conversations
from shardmill.transforms.ops.clip import Clip
from shardmill.transforms.ops.missing import FillMissing
from shardmill.transforms.ops.python import Python
from shardmill.transforms.ops.vectors import HotOp
from shardmill.transforms.stack import Stack
from shardmill.transforms.transform import FittedTransform, refuse_user_code

_MOST_CHOICES = 16
_SAME_UNITS = (Cast, Clip, FillMissing, Stack)


def load_transform(
    path: str | os.PathLike[str], variant: str | None = None, *, allow_code: bool = False
) -> "Transform":
    """Loads the transform that made a dataset's shards, or that `fit` stored.

    One SHA-256 covers the graph and all its assets, and no network is needed. A `python` op needs
    the modules and files that it was fitted with, and is refused if any has changed. Without
    `allow_code` no Python from the dataset runs. The graph is still a TensorFlow program, so load
    only datasets whose graphs you would run.

    Args:
      path: The dataset's folder. Only `manifest.json` and `_shardmill/transforms/` are needed.
      variant: One of the recipe's variants, in place of its own features.
      allow_code: Lets it import and run the Python functions that its recipe named.
    """
    folder = DatasetFolder.at(path)
    if (fit := variant_of(folder.manifest().transform, variant)) is None:
        raise DatasetError(f"{folder} has no transform. Only `build` and `fit` store one.")
    return Transform.of(folder.read(fit.file), allow_code, fit)


class Transform:
    """Turns raw columns into features. It is safe to use from several threads, and it pickles.

    It takes a dict of lists or arrays, an Arrow table or a data frame, and returns NumPy arrays as
    one batch of the loader has them. The values are the shards' own, bit for bit at any batch size,
    on the same kind of CPU. A missing input, inputs of unequal length and a value that does not fit
    the fitted type are errors.

    It runs the recipe's `derive` steps and broadcast joins itself, and no filter. A join uses a
    copy of the needed columns, which is as old as the fit, even where a frozen build has joined
    newer rows. A key that the copy lacks gives nulls, also with `inner`. A column that you pass
    takes the place of the copy's.

    It takes the results of `window`, `group`, a join with `many` and a join that was too large to
    broadcast as inputs. After `explode` a request has one item in place of the list, so a column
    that was derived from the whole list is an input too.

    A float64 is rounded for an input of float32. A source's options, such as `date_format`, do not
    apply to a request, so give dates as objects or in ISO 8601.

    The first call for each choice of features takes a second or so.
    """

    def __init__(
        self, fitted: FittedTransform, allow_code: bool, fit: StoredFit | None = None
    ) -> None:
        self._fitted = fitted
        self._fit = fit
        self._allow_code = allow_code
        self._processor = functools.lru_cache(_MOST_CHOICES)(
            functools.partial(Processor.serving, fitted)
        )
        self._inputs = functools.lru_cache(_MOST_CHOICES)(self._find_inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        shipped = inline.Shipped(self._functions if self._allow_code else ())
        return _unpickled, (self._fitted.data, self._allow_code, self._fit, shipped)

    @classmethod
    def of(cls, data: bytes, allow_code: bool, fit: StoredFit | None = None) -> "Transform":
        # `data` is the content of a stored transform's file.
        fitted = FittedTransform(data, serves=True)
        if allow_code:
            inline.adopt(fitted.archive.functions())
        return cls(fitted, allow_code, fit)

    @property
    def fitted(self) -> FittedTransform:
        return self._fitted

    @property
    def _functions(self) -> tuple[str, ...]:
        return tuple(op.function for op in self._fitted.ops if isinstance(op, Python))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a copy that `load_transform` opens, and that no rebuild changes.

        A function that the recipe had as an object is stored too, with all that it refers to.

        That is a pickle, which includes any secret in a variable that the function uses. It needs
        the same minor version of Python and the same packages, and is loaded only with
        `allow_code=True`. A function that imports a module of yours inside its body cannot be
        saved.

        Args:
          path: A new folder, or one that holds an earlier copy.
        """
        stored = self._fitted.archive.functions()
        missing = [each for each in self._functions if each not in stored]
        data = self._fitted.archive.with_functions(inline.copies_of(missing, are_needed=True))
        refuse_foreign_files(folder := DatasetFolder.at(path))
        with writing_lock(folder) as folder:
            if (earlier := earlier_manifest(folder, False)) and (
                earlier.contents or earlier.recipe
            ):
                raise UsageError(
                    f"{folder} is the output of a recipe or a copy. Save the transform to "
                    "another folder."
                )
            file, folded = (
                stage(folder, TRANSFORMS, "0", ".zip", data),
                self._fit and self._fit.folded,
            )
            fit = StoredFit(file=file, key=self._fitted.key, folded=folded)
            replace_dataset(folder, Manifest(transform=fit), ())

    def __shardmill_fitted__(self) -> FittedTransform:
        """Lets `Apply` and `Write` take it."""
        refuse_user_code(self._fitted, self._fitted.chains, self._allow_code)
        return self._fitted

    def __repr__(self) -> str:
        inputs, features = list_names(self.input_schema.names), list_names(self.schema.names)
        return f"<shardmill.Transform from {inputs} to {features}>"

    def _repr_html_(self) -> str:
        lines = []
        for name, chain in self._fitted.chains.items():
            kind, ops = (
                self._fitted.types(name)[-1].type,
                (step.op for step in chain.steps if step.at[0] == "ops"),
            )
            steps = [
                ", ".join(chain.from_columns),
                *(op.title if isinstance(op, Python) else op.name for op in ops),
            ]
            lines.append(
                [name, " › ".join(steps), type_name(kind.kind), f"{kind.ids:,}" if kind.ids else ""]
            )
        return html_table(
            f"Transform from {list_names(self.input_schema.names)}",
            ["", "made by", "type", "ids"],
            lines,
        )

    @property
    def schema(self) -> pa.Schema:
        """The features that it can give."""
        return self._fitted.served_schema

    @property
    def input_schema(self) -> pa.Schema:
        """The columns that it takes, from which it derives and joins any others.

        One that the caller must compute, such as a result of `window`, has the name of its step in
        its metadata, under `step`.
        """
        return self._processor(None).schema

    def __call__(
        self,
        columns: Any,
        features: Iterable[str] | None = None,
        *,
        masks: bool | None = None,
        pad_values: Mapping[str, Any] | None = None,
        widths: check.Widths | None = None,
        add_generation_prompt: bool = False,
    ) -> dict[str, Array]:
        """Returns NumPy arrays, as one batch of the loader would have them.

        Args:
          columns: A dict of lists or arrays, an Arrow table or a data frame. None is null. A joined
            column among them takes the place of the stored copy's.
          features: The features to make. By default all. Those with the op `label`, and columns
            that are kept as they are, come only if their inputs are given.
          masks: As for the loader's `batch`, and so are `pad_values` and `widths`.
          add_generation_prompt: Ends each conversation with the header of the assistant's turn.
        """
        if masks is None and pad_values is None and widths is None:
            layout = self._usual_layout
        else:
            layout = check.layout("transform", self.schema, masks, pad_values, widths)
        given = column_names(columns)
        names = self._features_for(given) if features is None else self._known(features)
        refuse_user_code(self._fitted, names, self._allow_code)
        processor = self._processor(tuple(names), self._joined_among(given))
        if add_generation_prompt:
            processor = replace(processor, transform=self._fitted.for_prompts)
        chunk = Chunk.of(self._batch(columns, given, names))
        done = processor.apply(next(processor.select(chunk)).inputs if processor.steps else chunk)
        for reject in done.rejects:
            fault = reject.fault
            column = f"column {quote(fault.column)}: " if fault.column else ""
            raise DataError(f"row {reject.origin.row}: {column}{fault.reason}.")
        return as_one_batch(done.rows, layout)

    @functools.cached_property
    def _usual_layout(self) -> Layout:
        return check.layout("transform", self.schema, None, None, None)

    def _joined_among(self, given: Sequence[str]) -> frozenset[str]:
        derivations = self._fitted.archive.description.derivations
        return derivations.joined.intersection(given) if derivations else frozenset()

    def _find_inputs(self, joined: frozenset[str]) -> dict[str, dict[str, pa.DataType]]:
        """By feature."""
        schemas = {
            name: Processor.serving(self._fitted, [name], joined).schema
            for name in self._fitted.chains
        }
        return {name: kinds_of(schema) for name, schema in schemas.items()}

    def num_ids(self, feature: str) -> int:
        """How many ids a feature has, counting from 0: the size for an embedding or a softmax.

        After `one_hot` or `multi_hot` it is the width of the vector.
        """
        (name,) = self._known([feature])
        types, steps = self._fitted.types(name), self._fitted.chains[name].steps
        ids = types[-1].type.ids
        if steps and isinstance(last := steps[-1].op, HotOp):
            ids = last.width(types[-2])
        if ids is None:
            raise UsageError(f"the feature {quote(name)} does not give ids.")
        return ids

    def vocabulary(self, feature: str) -> list[Any]:
        """What each id of a feature stands for, by id."""
        (name,) = self._known([feature])
        for step in reversed(self._fitted.chains[name].steps):
            if (tokens := step.op.tokens(self._fitted.known.get(step.key))) is not None:
                return tokens
        raise UsageError(f"the feature {quote(name)} has no vocabulary, label or tokenizer.")

    def decode(self, feature: str, ids: Any) -> Any:
        """Turns ids back into tokens, in lists of the same shape."""
        tokens = self.vocabulary(feature)

        def decoded(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return list(map(decoded, item))
            if not isinstance(item, int):
                return decoded(_plain_ids(item))
            if not 0 <= item < len(tokens):
                raise UsageError(
                    f"{quote(feature)} has ids from 0 to {len(tokens) - 1:,}, not {item}."
                )
            return tokens[item]

        return decoded(ids)

    def inverse(self, feature: str, values: Any, columns: Any = None) -> Array:
        """Turns a feature's values, such as a model's predictions, back into their own units.

        It undoes `z_score`, `min_max`, `robust_scale`, `log1p` and `label`, from the last op back.
        It passes over `clip`, `fill_missing` and `cast`, which keep the units.

        Args:
          feature: The one whose ops to undo.
          values: Numbers in any shape, with the rows first.
          columns: For a feature that is scaled `by` a key, a dict with that column, as in
            `{"shop": shops}`.
        """
        (name,) = self._known([feature])
        try:
            found = np.asarray(values, np.float64)
        except (TypeError, ValueError):
            raise UsageError(
                "inverse takes numbers, as an array or as lists of equal length."
            ) from None
        steps = zip(self._fitted.chains[name].steps, self._fitted.types(name), strict=False)
        for step, given in reversed(
            [each for each in steps if not isinstance(each[0].op, _SAME_UNITS)]
        ):
            keys = zip(step.op.other_columns(), given.others[-1:], strict=False)
            others = [_keys_for(found, columns, *each) for each in keys]
            if (undone := step.op.inverse(found, given, others)) is None:
                raise UsageError(f"the op {step.op.name} of {quote(name)} cannot be undone.")
            found = undone
        return found

    def statistics(self, feature: str) -> list[dict[str, Any]]:
        """For each fitted op of a feature, its name under `op` and what it learnt.

        That is, for example, `mean` and `std`, boundaries, or tokens with their counts.
        """
        (name,), found = self._known([feature]), []
        for step in self._fitted.chains[name].steps:
            if (own := self._fitted.known.get(step.key)) is not None:
                table = {} if own.table is None else own.table.to_pydict()
                found.append({"op": step.op.name, **own.values, **table})
        return found

    def export(
        self,
        path: str | os.PathLike[str],
        model: Any = None,
        features: Iterable[str] | None = None,
        *,
        masks: bool | None = None,
        pad_values: Mapping[str, Any] | None = None,
        widths: check.Widths | None = None,
    ) -> pa.Schema:
        """Writes a SavedModel from raw columns to features, which plain TensorFlow loads.

        Row steps are no graph, so it takes their columns as inputs, and warns of that. It returns
        the inputs that the SavedModel takes.

        Args:
          path: A folder that is empty or does not exist yet.
          model: A Keras 3 model to join to it. The SavedModel then gives that model's outputs.
          features: The features to make. By default those that the model's inputs are named after,
            or else all but those with the op `label` and the columns that are kept.
          masks: As for the loader's `batch`, and so are `pad_values` and `widths`. By default a
            model gets the masks that its inputs are named after, and the widths that they have.
        """
        inputs = model_inputs(model)
        lists = {each.name: list_depth(each.type) for each in self.schema if list_depth(each.type)}
        mask_of = {
            mask_name(name): name for name in lists if mask_name(name) not in self.schema.names
        }
        if features is None:
            features = list(inputs) or self._features_for(()) or self.schema.names
        outputs = ([features] if isinstance(features, str) else list(features)) or self.schema.names
        names = self._known(dict.fromkeys(mask_of.get(name, name) for name in outputs))
        layout = check.layout("export", self.schema, masks, pad_values, widths)
        asked = [mask_of[name] for name in (*outputs, *inputs) if name in mask_of]
        masked = {*asked, *(layout.masked if masks or not inputs else ())}
        outputs += [mask_name(name) for name in names if name in masked]
        shapes = {mask_of.get(name, name): shape for name, shape in inputs.items()}
        fixed = {name: shapes[name][1 : 1 + lists[name]] for name in lists if name in shapes}
        layout = replace(layout, masked=sorted(masked), widths={**fixed, **layout.widths})
        folder = storage.resolve(os.fspath(path), os.getcwd())
        return export(self._fitted, names, outputs, layout, folder, model)

    def _features_for(self, given: Sequence[str]) -> list[str]:
        present, inputs = set(given), self._inputs(self._joined_among(given))
        return [
            name
            for name, chain in self._fitted.chains.items()
            if present.issuperset(inputs[name])
            or not (chain.is_kept or any(isinstance(step.op, Label) for step in chain.steps))
        ]

    def _known(self, features: Iterable[str]) -> list[str]:
        names, known = (
            [features] if isinstance(features, str) else list(features),
            self.schema.names,
        )
        for name in names:
            if name not in self._fitted.chains:
                problem = f"no feature {quote(name)}. The features are: {list_names(known)}."
                raise UsageError(problem + did_you_mean(name, known))
        return names

    def _batch(self, columns: Any, given: Sequence[str], features: Sequence[str]) -> pa.RecordBatch:
        arrays, inputs = dict[str, pa.Array](), self._inputs(self._joined_among(given))
        as_json, optional = self._chat_inputs
        for feature in features or self.schema.names:
            for name, kind in inputs[feature].items():
                if name not in given and name not in optional:
                    step = (self.input_schema.field(name).metadata or {}).get(b"step", b"").decode()
                    why = step and f" It is a result of {step}, which needs more than a request."
                    raise UsageError(
                        f"the input {quote(name)} is missing, and the feature {quote(feature)} "
                        f"needs it.{why} The inputs given are: {list_names(given)}. Add it, or "
                        "name the features to make with features=[...]."
                    )
                if name in given and name not in arrays:
                    read = to_json_column if name in as_json else to_column
                    arrays[name] = read(name, columns[name], kind)
        # A feature may be made of constants alone.
        rows = _common_length(arrays or {name: columns[name] for name in given})
        return batch_of(dict.fromkeys(optional, pa.nulls(rows, pa.string())) | arrays, rows)

    @functools.cached_property
    def _chat_inputs(self) -> tuple[set[str], set[str]]:
        """Of those that only `chat` reads: the ones that pass as JSON, and the optional ones."""
        chains, inputs = self._fitted.chains, self._inputs(frozenset())
        as_json, optional, others = set[str](), set[str](), set[str]()
        for name, chain in chains.items():
            if takes_conversations(chain) and inputs[name].keys() == set(chain.columns):
                as_json.update(json_columns(chain))
                needed = chain.from_columns if len(chain.from_columns) == 1 else ()
                optional.update(set(chain.columns) - set(needed))
            else:
                others.update(inputs[name])
        return as_json - others, optional - others


def _keys_for(values: Array, columns: Any, name: str, kind: pa.DataType) -> pa.Array:
    if columns is None or isinstance(columns, list | tuple) or name not in column_names(columns):
        raise UsageError(
            f"each value of {quote(name)} has a scale of its own. Give them, one for each row: "
            f"inverse(feature, values, {{{quote(name)}: [...]}})."
        )
    if values.shape[:1] != (len(keys := to_column(name, columns[name], kind)),):
        raise UsageError(
            f"{quote(name)} has {len(keys):,} values, and those to undo have the shape "
            f"{values.shape}. Give one for each row."
        )
    return keys


def _unpickled(
    data: bytes, allow_code: bool, fit: StoredFit | None = None, _: object = None
) -> Transform:
    return Transform.of(data, allow_code, fit)


def _common_length(arrays: Mapping[str, pa.Array]) -> int:
    by_length = {len(array): name for name, array in arrays.items()}
    if len(by_length) > 1:
        lengths = " and ".join(
            f"{quote(name)} has {length:,}" for length, name in by_length.items()
        )
        raise UsageError(f"the inputs differ in length: {lengths}. Give one value for each row.")
    return next(iter(by_length), 0)


def _plain_ids(ids: Any) -> Any:
    array = np.asarray(ids)
    if array.dtype.kind not in "iu" and array.size:
        raise UsageError(f"ids are integers, but these are {array.dtype}.")
    return array.tolist()
