"""Each kind of field as ONNX nodes. `exporting` checks them against the fields themselves."""

from functools import singledispatch
from itertools import takewhile
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from fm_lightning.errors import InputError
from fm_lightning.features.categories import Categorical, Cross, Hashed
from fm_lightning.features.field import UNKNOWN, Field
from fm_lightning.features.lists import List
from fm_lightning.features.numbers import Amount, Bucketed, Number
from fm_lightning.features.records import ITEM
from fm_lightning.features.times import TimePart

TEXT, NUMBER, TIME, LIST = "text", "number", "time", "list"
FORMS = {
    TEXT: "Text [batch], trimmed and in Unicode NFC. Integers without '.0'. Missing is ''.",
    NUMBER: "Double [batch]. Missing is NaN.",
    TIME: "Double [batch]: seconds since 1970, UTC. Missing is NaN.",
    LIST: "Text [batch, n]: a row's items, padded with ''.",
}


def form_of(field: Field) -> str:
    kinds = {List: LIST, TimePart: TIME, Amount: NUMBER, Field: TEXT}
    return next(form for kind, form in kinds.items() if isinstance(field, kind))


class Graph:
    """`graph.Add(a, 1)` adds a node, and returns its output's name."""

    def __init__(self, forms: dict[str, str]) -> None:
        self.forms = forms
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __getattr__(self, operator: str) -> Any:
        def add(*inputs: Any, **attributes: Any) -> str:
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            # Columns' names never begin with a space.
            output = f" {len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, names, [output], **attributes))
            return output

        return add

    def encode(self, field: Field) -> "Encoded":
        """Add a field's nodes. A class with methods of its own cannot use its base class's."""
        kinds = takewhile(lambda kind: kind not in encode.registry, type(field).__mro__)
        own = (v for kind in kinds for name, v in vars(kind).items() if not name.startswith("__"))
        changed = any(isinstance(each, FunctionType | property) for each in own)
        return encode.dispatch(object if changed else type(field))(field, self)

    def constant(self, value: Any) -> str:
        array = np.asarray(value, object if isinstance(value, str) else None)
        self.constants.append(numpy_helper.from_array(array, f" constant {len(self.constants)}"))
        return self.constants[-1].name

    def blank(self, text: str) -> str:
        return self.Equal(text, self.constant(""))

    def number(self, column: str) -> str:
        """A column that another field takes as text is converted."""
        if self.forms[column] != TEXT:
            return column
        text = self.Where(self.blank(column), self.constant("nan"), column)
        return self.Cast(text, to=TensorProto.DOUBLE)

    def ids(self, text: str) -> str:
        """As much of `as_ids` as ONNX can do."""
        for truth in ("true", "false"):
            spelt = (self.Equal(text, self.constant(it)) for it in (truth.title(), truth.upper()))
            text = self.Where(self.Or(*spelt), self.constant(truth), text)
        return text

    def look_up(self, text: str, field: Categorical) -> str:
        positions = {value: at for at, value in enumerate(field.vocabulary, 1)}
        for truth in {"true", "false"} & positions.keys():  # Cheaper than `ids`.
            positions |= dict.fromkeys((truth.title(), truth.upper()), positions[truth])
        positions.setdefault("", UNKNOWN)
        table = {"keys_strings": list(positions), "values_int64s": list(positions.values())}
        return self.LabelEncoder(text, domain="ai.onnx.ml", default_int64=UNKNOWN, **table)


class Encoded(NamedTuple):
    """Names of tensors: (batch,) or, for a list, (batch, n)."""

    indices: str
    values: str | None = None


@singledispatch
def encode(field: Field, graph: Graph) -> Encoded:
    raise InputError(f"A field of the kind {field.kind} cannot be exported: it has no ONNX nodes.")


@encode.register
def _(field: Categorical, graph: Graph) -> Encoded:
    return Encoded(graph.look_up(field.column, field))


@encode.register
def _(field: Cross, graph: Graph) -> Encoded:
    first, second = map(graph.ids, field.columns)
    joined = graph.StringConcat(graph.StringConcat(first, graph.constant(ITEM)), second)
    return Encoded(graph.look_up(joined, field))


@encode.register
def _(field: Hashed, graph: Graph) -> Encoded:
    hashes = graph.MurmurHash3(graph.ids(field.column), domain="com.microsoft", seed=0, positive=1)
    buckets = graph.Add(graph.Mod(graph.Cast(hashes, to=TensorProto.INT64), field.buckets), 1)
    return Encoded(graph.Where(graph.blank(field.column), UNKNOWN, buckets))


@encode.register
def _(field: List, graph: Graph) -> Encoded:
    # One more slot holds the blank item that stands for an empty list.
    present = graph.Cast(graph.Not(graph.blank(field.column)), to=TensorProto.FLOAT)
    count = graph.ReduceSum(present, [1])
    empty = graph.Cast(graph.Equal(count, np.float32(0)), to=TensorProto.FLOAT)
    present = graph.Concat(present, empty, axis=1)
    blanks = graph.Expand(graph.constant(""), graph.Shape(count))
    indices = graph.look_up(graph.Concat(field.column, blanks, axis=1), field)
    # A feature that stands in several slots counts in the first of them.
    same = graph.Equal(graph.Unsqueeze(indices, [2]), graph.Unsqueeze(indices, [1]))
    earlier = graph.Trilu(graph.Cast(same, to=TensorProto.FLOAT), -1, upper=0)
    repeats = graph.ReduceSum(graph.Mul(earlier, graph.Unsqueeze(present, [1])), [2], keepdims=0)
    first = graph.Relu(graph.Sub(present, repeats))
    return Encoded(indices, graph.Div(first, graph.Sqrt(graph.ReduceSum(first, [1]))))


@encode.register
def _(field: TimePart, graph: Graph) -> Encoded:
    seconds = graph.number(field.column)
    missing = graph.IsNaN(seconds)
    units = graph.Floor(graph.Div(graph.Where(missing, 0.0, seconds), float(field.unit)))
    part = graph.Add(graph.Cast(units, to=TensorProto.INT64), field.shift)
    part = graph.Mod(part, field.period) if field.period else part
    text = graph.Cast(part, to=TensorProto.STRING)
    return Encoded(graph.look_up(graph.Where(missing, graph.constant(""), text), field))


@encode.register
def _(field: Bucketed, graph: Graph) -> Encoded:
    numbers = graph.number(field.column)
    # NaN is above nothing, not even the first edge, and so is the unknown feature.
    edges = np.array([-np.inf, *np.nextafter(field.edges, np.inf)])
    above = graph.GreaterOrEqual(graph.Unsqueeze(numbers, [1]), edges)
    buckets = graph.ReduceSum(graph.Cast(above, to=TensorProto.INT64), [1], keepdims=0)
    if not field.multi_valued:
        return Encoded(buckets)
    indices, values = field.items()
    return Encoded(graph.Gather(indices.astype(np.int64), buckets), graph.Gather(values, buckets))


@encode.register
def _(field: Number, graph: Graph) -> Encoded:
    missing = graph.IsNaN(numbers := graph.number(field.column))
    held = graph.Clip(numbers, field.low, field.high)
    if field.scale == "log":
        scaled = graph.Mul(graph.Sign(held), graph.Log(graph.Add(graph.Abs(held), 1.0)))
    else:
        scaled = graph.Div(graph.Sub(held, field.mean), field.spread)
    values = graph.Cast(graph.Where(missing, 1.0, scaled), to=TensorProto.FLOAT)
    return Encoded(graph.Where(missing, UNKNOWN, 1), values)
