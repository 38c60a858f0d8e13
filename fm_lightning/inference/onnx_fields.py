"""Each kind of field as ONNX nodes. `exporting` checks them against the fields themselves."""

from functools import singledispatch
from itertools import count, product, takewhile
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from fm_lightning.errors import InputError
from fm_lightning.features.categories import Categorical, Cross, Hashed
from fm_lightning.features.field import UNKNOWN, Field
from fm_lightning.features.label_counts import CrossCounts, LabelCounts, shared_features
from fm_lightning.features.lists import List
from fm_lightning.features.numbers import Amount, Bucketed, Number
from fm_lightning.features.records import ITEM
from fm_lightning.features.text import LETTER, Text
from fm_lightning.features.times import TimePart
from fm_lightning.features.vectors import Vector
from fm_lightning.features.weighted import Weighted

TEXT, NUMBER, TIME, LIST, PAIRS, VECTOR = "text", "number", "time", "list", "pairs", "vector"
FORMS = {
    TEXT: "Text [batch], trimmed and in Unicode NFC. Integers without '.0'. Missing is ''.",
    NUMBER: "Double [batch]. Missing is NaN.",
    TIME: "Double [batch]: seconds since 1970, UTC. Missing is NaN.",
    LIST: "Text [batch, n]: a row's items, padded with ''.",
    PAIRS: "Text [batch, n]: a row's items as id:weight, padded with ''.",
    VECTOR: "Double [batch, length]. Missing is NaN.",
}


def form_of(field: Field) -> str:
    kinds = {
        Text: TEXT,
        Weighted: PAIRS,
        List: LIST,
        Vector: VECTOR,
        TimePart: TIME,
        Amount: NUMBER,
        Field: TEXT,
    }
    return next(form for kind, form in kinds.items() if isinstance(field, kind))


class Graph:
    """`graph.Add(a, 1)` adds a node, and returns its output's name."""

    def __init__(self, forms: dict[str, str]) -> None:
        self.forms = forms
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.numbers = count()

    def __getattr__(self, operator: str) -> Any:
        def add(*inputs: Any, **attributes: Any) -> str:
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            # Columns' names never begin with a space.
            output = f" {next(self.numbers)}"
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

    def hashes(self, text: str) -> str:
        hashes = self.MurmurHash3(self.ids(text), domain="com.microsoft", seed=0, positive=1)
        return self.Cast(hashes, to=TensorProto.INT64)

    def tokens(self, text: str, pattern: str) -> str:
        """All matches, along one more axis. There may be none, and blanks fill the rest."""
        settings = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": pattern}
        return self.Tokenizer(text, domain="com.microsoft", **settings)

    def token(self, text: str, pattern: str) -> str:
        """The first match in each item of a list, or a blank."""
        blanks = self.Expand(self.constant(""), self.Shape(self.Unsqueeze(text, [2])))
        return self.Gather(self.Concat(self.tokens(text, pattern), blanks, axis=2), 0, axis=2)

    def look_up(self, text: str, field: Categorical, end: str = "") -> str:
        """Each text but a blank has that `end` after its value."""
        positions = {value: at for at, value in enumerate(field.vocabulary, 1)}
        if isinstance(field, Text):  # Only ASCII has been put in lower case.
            others = {word: at for word, at in positions.items() if not word.isascii()}
            for form, (word, at) in product((str.capitalize, str.upper), others.items()):
                if "".join(letter.lower()[0] for letter in form(word)) == word:
                    positions[form(word).encode().lower().decode()] = at
        for truth in {"true", "false"} & positions.keys():  # Cheaper than `ids`.
            positions |= dict.fromkeys((truth.title(), truth.upper()), positions[truth])
        positions.setdefault("", UNKNOWN)
        table = {
            "keys_strings": [each and each + end for each in positions],
            "values_int64s": list(positions.values()),
        }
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
    return Encoded(graph.look_up(_joined(field, graph), field))


def _joined(field: Cross, graph: Graph) -> str:
    first, second = map(graph.ids, field.columns)
    return graph.StringConcat(graph.StringConcat(first, graph.constant(ITEM)), second)


@encode.register
def _(field: Hashed, graph: Graph) -> Encoded:
    buckets = graph.Add(graph.Mod(graph.hashes(field.column), field.buckets), 1)
    return Encoded(graph.Where(graph.blank(field.column), UNKNOWN, buckets))


@encode.register(CrossCounts)
@encode.register
def _(field: LabelCounts, graph: Graph) -> Encoded:
    keys = _joined(field, graph) if isinstance(field, Cross) else field.column
    own, counts = graph.look_up(keys, field), field.sorted_counts
    table = {"keys_int64s": counts[:, 0], "values_int64s": shared_features(counts[:, 1:])}
    shared = graph.LabelEncoder(
        graph.hashes(keys), domain="ai.onnx.ml", default_int64=UNKNOWN, **table
    )
    return Encoded(graph.Where(graph.Equal(own, UNKNOWN), shared, own))


@encode.register
def _(field: List, graph: Graph) -> Encoded:
    return _as_set(field, graph, field.column)


@encode.register
def _(field: Text, graph: Graph) -> Encoded:
    # No other locale is on every machine.
    settings = {"case_change_action": "LOWER", "is_case_sensitive": 1, "locale": "C"}
    lower = graph.StringNormalizer(field.column, **settings)
    return _as_set(field, graph, graph.tokens(lower, f"[{LETTER}]+"))


@encode.register
def _(field: Weighted, graph: Graph) -> Encoded:
    items, present = _with_blank_item(graph, field.column)
    blank, indices = graph.blank(items), graph.look_up(graph.token(items, "^.*:"), field, ":")
    texts = graph.Where(blank, graph.constant("0"), graph.token(items, "[^:]+$"))
    held = graph.Clip(graph.Cast(texts, to=TensorProto.DOUBLE), -field.largest, field.largest)
    scaled = graph.Cast(graph.Div(held, field.scale), to=TensorProto.FLOAT)
    same, first = _first_slots(graph, indices, present)
    values = graph.Unsqueeze(graph.Where(blank, present, scaled), [1])
    sums = graph.ReduceSum(graph.Mul(same, values), [2], keepdims=0)
    return Encoded(indices, graph.Mul(first, sums))


def _as_set(field: List, graph: Graph, items: str) -> Encoded:
    items, present = _with_blank_item(graph, items)
    _, first = _first_slots(graph, indices := graph.look_up(items, field), present)
    return Encoded(indices, graph.Div(first, graph.Sqrt(graph.ReduceSum(first, [1]))))


def _with_blank_item(graph: Graph, items: str) -> tuple[str, str]:
    """One more slot holds the blank that stands for an empty list. Also 1 for each slot in use."""
    column = graph.Concat(graph.Shape(items, end=1), [1], axis=0)
    items = graph.Concat(graph.Expand(graph.constant(""), column), items, axis=1)
    present = graph.Cast(graph.Not(graph.blank(items)), to=TensorProto.FLOAT)
    empty = graph.Equal(graph.ReduceSum(present, [1]), np.float32(0))
    slots = graph.Cast(empty, to=TensorProto.FLOAT), graph.Slice(present, [1], [2**31], [1])
    return items, graph.Concat(*slots, axis=1)


def _first_slots(graph: Graph, indices: str, present: str) -> tuple[str, str]:
    """Which pairs of slots have the same feature, and 1 for the first slot in use of each."""
    equal = graph.Equal(graph.Unsqueeze(indices, [2]), graph.Unsqueeze(indices, [1]))
    same = graph.Cast(equal, to=TensorProto.FLOAT)
    earlier = graph.Mul(graph.Trilu(same, -1, upper=0), graph.Unsqueeze(present, [1]))
    return same, graph.Relu(graph.Sub(present, graph.ReduceSum(earlier, [2], keepdims=0)))


@encode.register
def _(field: Vector, graph: Graph) -> Encoded:
    missing = graph.IsNaN(field.column)
    held = graph.Max(
        graph.Min(graph.Where(missing, field.mean, field.column), field.high), field.low
    )
    scaled = graph.Cast(graph.Div(graph.Sub(held, field.mean), field.scale), to=TensorProto.FLOAT)
    blank = graph.ReduceMin(graph.Cast(missing, to=TensorProto.FLOAT), [1])
    values = graph.Concat(blank, scaled, axis=1)
    return Encoded(graph.Expand(np.arange(field.size), graph.Shape(values)), values)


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
