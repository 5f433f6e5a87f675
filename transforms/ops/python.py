"""A user's own function as an op."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator

from shardmill.arrow.arrays import (
    Mask,
    null_mask,
    pack_lists,
    single_array,
    unpack_lists,
)
from shardmill.arrow.conversion import convert, plain_type
from shardmill.arrow.objects import MISFITS, array_of
from shardmill.arrow.padding import to_padded
from shardmill.arrow.types import (
    common_type,
    element_type,
    is_number,
    is_sequence,
    parse_type,
    type_name,
)
from shardmill.errors import DataError, RecipeError, UsageError, describe, list_names, under
from shardmill.options import OneOrMore, TypeName
from shardmill.transforms import inline, user_code
from shardmill.transforms.op import ArrowOp, Given, Result, Statistics, ValueType

_ROWS_TRIED = 32
_BROKEN_CODE = (ImportError, SyntaxError, NameError)


class _BadBatch(Exception):
    """Says why some row of a batch is bad."""


def _as_reference(function: object) -> object:
    return inline.reference_to(function) if callable(function) else function


class Python(ArrowOp):
    """Calls your function on each batch. It must give one result for each row, from that row alone.

    It gets one argument for each column of `from`, may return a list or an array, and may be called
    from several threads. Numbers are rounded to `float32` or `float16`, and any other result that
    does not fit `returns` is a bad row.

    A row on which the function raises is a bad row too. shardmill finds it by calling the function
    again on halves of the batch. A `NameError`, an `ImportError` or a `SyntaxError` stops the run
    at once.

    A change to the module, or to any module of yours that it imports, makes the next build start
    over. Installed packages are not followed. The function runs with a fresh copy of the modules in
    the recipe's folder, so it does not see what your own program has changed in them.

    A function in a notebook or in the running script can be given as an object, or named as
    `__main__:NAME`. A change to its code, or to a variable, class or function that it uses, then
    builds anew. A change to an environment variable is not noticed. Serving needs the same code,
    and `allow_code=True`.
    """

    name = "python"
    combines = True
    runs_user_code = True
    version = 1
    in_graph_alternative = "Use built-in ops, or write it with TensorFlow as a preprocessing_fn."

    function: Annotated[user_code.Reference, BeforeValidator(_as_reference)]
    """`module:function`, with a module beside the recipe or installed. In Python, any function."""
    returns: TypeName | None = None
    """The type of one row's result, such as `list<string>`. By default that of its input.

    For a function that is given as an object, it is what that returns for the first rows.

    It then sees those rows twice. In a variant's own features, and with an unbounded source, a
    function that changes the type needs this option.
    """
    input: Literal["list", "numpy", "arrow"] = "list"
    """The form of the arguments. A list has None for null, and NumPy arrays are padded."""
    files: OneOrMore = ()
    """Files that the function reads. Remote workers get them, and a change to one is noticed."""

    @property
    def refuses(self) -> bool:
        return True

    def result(self, given: Given) -> ValueType:
        return ValueType(parse_type(self.returns) if self.returns else given.type.kind)

    @property
    def is_inline(self) -> bool:
        return self.function.startswith(inline.PREFIX)

    @property
    def title(self) -> str:
        return inline.shown(self.function)

    def load(self, base: str) -> Statistics:
        if self.is_inline:
            files = user_code.file_checksums(self.files, base)
            return Statistics(
                {"origin": inline.origin_of(self.function), "folder": base, "files": files}
                if files
                else {"origin": inline.origin_of(self.function)}
            )
        module, _, name = self.function.partition(":")
        code = user_code.UserCode(module, base, self.files)
        with under("function"):
            if not callable(function := code.find(name)):
                raise RecipeError(f"{self.title} is not a function.")
        more = {"dependencies": found} if (found := code.dependencies()) else {}
        return Statistics({"code": code.checksum(function), "folder": base, **more})

    def prepare(self, given: Given) -> Callable[[Sequence[pa.Array]], Result]:
        assert given.statistics is not None
        function, running = self._found(given.statistics.values)
        kind = self.result(given).kind

        def apply(columns: Sequence[pa.Array]) -> Result:
            with running():
                return self._call(function, columns, kind)

        return apply

    def type_returned(self, given: Given, columns: Sequence[pa.Array]) -> pa.DataType | None:
        """For some rows, or else for those of them that it takes one by one."""
        assert given.statistics is not None
        function, found = self._found(given.statistics.values)[0], list[pa.DataType]()
        rows = (
            [each.slice(n, 1) for each in columns] for n in range(min(len(columns[0]), _ROWS_TRIED))
        )
        for own in itertools.chain([columns], rows):
            with contextlib.suppress(_BadBatch):
                found.append(plain_type(self._returned(function, own, given.type.kind).type))
                if own is columns:
                    break
        kind = functools.reduce(lambda a, b: common_type(a, b) or a, found, pa.null())
        return None if pa.types.is_null(element_type(kind)) else kind

    def _found(
        self, fitted: Mapping[str, Any]
    ) -> tuple[Any, Callable[[], AbstractContextManager[None]]]:
        """The function, and the context in which to call it."""
        running: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        if self.is_inline:
            function = inline.find(self.function, fitted["origin"])
            files = user_code.file_checksums(self.files, fitted.get("folder", ""))
            changed = [
                name for name, checksum in files.items() if checksum != fitted["files"][name]
            ]
        else:
            module, _, name = self.function.partition(":")
            code = user_code.UserCode(module, fitted["folder"], self.files)
            function, running = code.find(name), code.running
            changed = [module] * (code.checksum(function) != fitted["code"])
            changed += code.changed_among(fitted.get("dependencies", {}))
        if changed:
            raise UsageError(
                f"{list_names(changed)} is not as it was when the transform with {self.title} "
                "was fitted, so the results could differ from those in the shards. Restore it, or "
                "run `shardmill build`, which fits the transform again unless it is frozen."
            )
        return function, running

    def _call(self, function: Any, columns: Sequence[pa.Array], kind: pa.DataType) -> Result:
        """Halves a batch that fails until the rows that are to blame stand alone."""
        rows = len(columns[0])
        parts, faults, waiting = [pa.array([], kind)], {}, [(0, rows)] if rows else []
        while waiting:
            start, size = waiting.pop()
            try:
                own = [column.slice(start, size) for column in columns]
                part, lost = self._results(function, own, kind, is_whole=size == rows)
            except _BadBatch as refusal:
                if half := size // 2:
                    waiting += [(start + half, size - half), (start, half)]
                    continue
                part, faults[start] = pa.nulls(1, kind), str(refusal)
            else:
                faults |= dict.fromkeys((start + np.flatnonzero(lost)).tolist(), self._misfit(kind))
            parts.append(part)
        return Result(parts[1] if len(parts) == 2 else pa.concat_arrays(parts), faults=faults)

    def _returned(self, function: Any, columns: Sequence[pa.Array], kind: pa.DataType) -> pa.Array:
        arguments, rows = [self._argument(column) for column in columns], len(columns[0])
        try:
            with user_code.interruptible():
                returned = function(*arguments)
        except Exception as error:
            raised = describe(error)
            # An unbound local comes of a branch that some rows take.
            if isinstance(error, _BROKEN_CODE) and not isinstance(error, UnboundLocalError):
                raise DataError(f"{self.title} raised {raised}. Mend the function.") from None
            advice = "Mend the function, or filter out such rows"
            if isinstance(error, AttributeError | TypeError) and "'list'" in str(error):
                advice = "It gets a list of many rows' values. Return a result for each"
            raise _BadBatch(f"makes {self.title} raise {raised}\n{advice}") from None
        found = self._as_array(returned, kind)
        if len(found) != rows:
            raise DataError(
                f"{self.title} was given {rows:,} rows and returned {len(found):,}. It is "
                "called on a batch, and must return one result for each row."
            )
        return found

    def _results(
        self, function: Any, columns: Sequence[pa.Array], kind: pa.DataType, is_whole: bool
    ) -> tuple[pa.Array, Mask]:
        found, rows = self._returned(function, columns, kind), len(columns[0])
        if common_type(found.type, kind) is None:
            name = type_name(found.type)
            problem = f"{name}, but the op expects {type_name(kind)}"
            advice = f"Add returns: {name} to the op"
            if is_whole and rows > 1:
                raise DataError(f"{self.title} returned {problem}. {advice}.")
            raise _BadBatch(f"makes {self.title} return {problem}\n{advice}")
        return _rounded(found, kind)

    def _misfit(self, kind: pa.DataType) -> str:
        why = f"makes {self.title} return what does not fit {type_name(kind)}"
        return f"{why}\nGive a wider type as returns"

    def _argument(self, column: pa.Array) -> Any:
        if self.input != "numpy":
            return column.to_pylist() if self.input == "list" else column
        try:
            return to_padded(self.title, column)
        except DataError:
            why = f"gives {self.title} a null, which its NumPy array cannot hold"
            raise _BadBatch(f"{why}\nPut fill_missing before it, or set input: list") from None

    def _as_array(self, returned: Any, kind: pa.DataType) -> pa.Array:
        if isinstance(returned, pa.Array | pa.ChunkedArray):
            return single_array(returned)
        if isinstance(returned, str | bytes | dict) or not isinstance(returned, Iterable):
            raise DataError(
                f"{self.title} must return a list or an array of {type_name(kind)}, with one "
                f"result for each row, and it returned one {type(returned).__name__}."
            )
        try:
            return array_of(returned)
        except MISFITS:
            raise _BadBatch(self._misfit(kind)) from None


def _rounded(found: pa.Array, kind: pa.DataType) -> tuple[pa.Array, Mask]:
    """Converts exactly, except that a narrow float may be the nearest one within its range."""
    element = element_type(kind)
    if element not in (pa.float16(), pa.float32()) or not is_number(element_type(found.type)):
        return convert(found, kind)
    return convert(_nearest(found, element), kind)


def _nearest(column: pa.Array, element: pa.DataType) -> pa.Array:
    """Leaves a number beyond the range as it is, for the conversion to refuse."""
    if is_sequence(column.type):
        values, offsets = unpack_lists(column)
        return pack_lists(_nearest(values, element), offsets, null_mask(column))
    wide = column.cast(pa.float64(), safe=False)
    nearest = wide.cast(element, safe=False).cast(pa.float64())
    return pc.if_else(pc.is_inf(nearest), wide, nearest)
