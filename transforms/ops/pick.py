"""Goes on with one of an op's several outputs."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import quote
from shardmill.transforms.op import ArrowOp, Given, Result, ValueType


class Pick(ArrowOp):
    """Takes one output of the op before it, or one field of a struct."""

    name = "pick"
    in_graph_alternative = "Name the field in from, as in from: column.field."
    output: str
    """The name of the output or the field."""

    def result(self, given: Given) -> ValueType:
        kind = given.type.kind
        if not pa.types.is_struct(kind) or self.output not in kind.names:
            wanted = f"a struct with the field {quote(self.output)}"
            raise self.refusal(wanted, given, "Check the name, and the op before it.")
        place = kind.get_field_index(self.output)
        return given.type.outputs[place] if given.type.outputs else ValueType(kind[place].type)

    def prepare(self, given: Given) -> Callable[[Sequence[pa.Array]], Result]:
        return lambda columns: Result(pc.struct_field(columns[0], [self.output]))
