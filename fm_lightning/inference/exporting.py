"""One ONNX file from raw columns to the score, with the Encoder inside it."""

import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from fm_lightning.errors import InputError
from fm_lightning.features.categories import Cross
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.lists import List
from fm_lightning.features.numbers import Amount
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ITEM, Records
from fm_lightning.features.sparse import Sparse
from fm_lightning.features.text import Text
from fm_lightning.features.times import as_times
from fm_lightning.features.vectors import Vector
from fm_lightning.files import replacing
from fm_lightning.inference.onnx_fields import (
    FORMS,
    LIST,
    NUMBER,
    PAIRS,
    TEXT,
    TIME,
    VECTOR,
    Graph,
    form_of,
)
from fm_lightning.models.base import Model
from fm_lightning.nn.interactions import pairwise
from fm_lightning.nn.table import Lookup

OPSETS = {"": 20, "ai.onnx.ml": 4, "com.microsoft": 1}
IR_VERSION = 9
MOST_BYTES = 2 * 10**9
TOLERANCE = 1e-5
TEST_ROWS = 200
WIDE = {LIST, PAIRS, VECTOR}
"""The forms with several values in a row."""


def export(model: Model, path: Path, predict: Callable[[Any], np.ndarray]) -> float:
    """Write the file only if it agrees with `predict`. Return the largest difference."""
    if model.catalogue:
        raise InputError(
            "A model of events cannot be exported. `embed` gives vectors for any index."
        )
    if any(isinstance(each, Sparse) for each in model.encoder.fields.values()):
        raise InputError(
            "A model of numbered features has no raw columns to export. Use `predict`."
        )
    if path.suffix.lower() != ".onnx":
        raise InputError(f"`command.output` must end in .onnx, not {path.name!r}.")
    size = sum(4 * each.numel() for each in model.parameters()) + len(model.encoder.json)
    if size > MOST_BYTES:
        raise InputError("ONNX holds at most 2 GB. Hash the largest fields, or lower the rank.")
    forms = input_forms(model.encoder)
    content = _build(model, forms).SerializeToString()
    inputs = _test_cases(model.encoder, forms)
    frame = pd.DataFrame({name: values.tolist() for name, values in inputs.items()})
    (quiet := onnxruntime.SessionOptions()).log_severity_level = 3  # It remarks on each default.
    session = onnxruntime.InferenceSession(content, quiet, providers=["CPUExecutionProvider"])
    difference = float(np.abs(session.run(None, inputs)[0] - predict(frame)).max())
    if not difference <= TOLERANCE * model.task.scale:
        raise InputError(f"The export differs from the model by {difference:.2g}. It is not saved.")
    with replacing(path) as partial:
        partial.write_bytes(content)
    return difference


def input_forms(encoder: Encoder) -> dict[str, str]:
    forms = {}
    for column in encoder.columns:
        wanted = {form_of(field) for field in encoder.fields.values() if column in field.columns}
        if column == "score" or (wanted & WIDE and len(wanted) > 1):
            why = "is the output's name" if column == "score" else "is both a list and one value"
            raise InputError(f"The column {column!r} cannot be an ONNX input: it {why}.")
        forms[column] = next(form for form in (*WIDE, TEXT, TIME, NUMBER) if form in wanted)
    return forms


class Head(nn.Module):
    """From indices and values to the score: the single-valued fields together, then each list."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        table, task = self.model.table, self.model.task
        member = torch.arange(table.members, device=table.bias.device)[:, None]
        gathered = [  # Each row once for each member.
            [
                it.flatten(0, 1)
                for it in table.gather(indices[:, None] * table.members + member, values[:, None])
            ]
            for indices, values in zip(inputs[::2], inputs[1::2], strict=True)
        ]
        linear = table.bias + torch.cat([weights for weights, _ in gathered], 1).sum(1)
        vectors = [each for _, each in gathered]
        singles = len(inputs) // 2 - sum(f.multi_valued for f in self.model.encoder.fields.values())
        vectors[0] = vectors[0][:, table.linear_only :]
        fields = vectors[:singles] + [each.sum(1, keepdim=True) for each in vectors[singles:]]
        if self.model.rank:
            lookup = Lookup(linear, pairwise(torch.cat(vectors, 1)), torch.cat(fields, 1), linear)
            linear = linear + self.model.interact(lookup)
        return task.score(task.output(linear.view(-1, table.members).mean(1)))


def _build(model: Model, forms: dict[str, str]) -> onnx.ModelProto:
    encoder, graph = model.encoder, Graph(forms)
    fed: list[Any] = []
    singles, offsets, examples = [], [], []
    for field, offset in zip(encoder.fields.values(), encoder.offsets, strict=True):
        encoded = graph.encode(field)
        if field.multi_valued:
            fed += [graph.Add(encoded.indices, offset), encoded.values]
            examples += [torch.zeros(2, 3, dtype=torch.int64), torch.ones(2, 3)]
        else:
            singles.append(encoded)
            offsets.append(offset)
    if singles:
        one = helper.make_tensor("", TensorProto.FLOAT, [1], [1])
        ones = graph.ConstantOfShape(graph.Shape(singles[0].indices), value=one)
        flat = (graph.Concat(*(n or ones for n in it), axis=0) for it in zip(*singles, strict=True))
        indices, values = (graph.Transpose(graph.Reshape(it, [len(singles), -1])) for it in flat)
        fed = [graph.Add(indices, offsets), values, *fed]
        examples = [torch.tensor([offsets] * 2), torch.ones(2, len(offsets)), *examples]

    _make_optional(graph, encoder)
    head = _export_head(model, [each.to(model.device) for each in examples], bool(singles))
    ends = zip([*fed, head.output[0].name], [*(it.name for it in head.input), "score"], strict=True)
    *joints, last = (helper.make_node("Identity", [source], [target]) for source, target in ends)
    whole = helper.make_graph(
        [*graph.nodes, *joints, *head.node, last],
        type(model).__name__,
        [
            _input(name, form, "batch" + " or 1" * (name in encoder.defaults))
            for name, form in forms.items()
        ],
        [helper.make_tensor_value_info("score", TensorProto.DOUBLE, ["batch"])],
        [*graph.constants, *head.initializer],
    )
    opsets = [helper.make_opsetid(*each) for each in OPSETS.items()]
    built = helper.make_model(whole, opset_imports=opsets, ir_version=IR_VERSION)
    built.producer_name = "fm-lightning"
    helper.set_model_props(built, {"inputs": json.dumps({k: FORMS[v] for k, v in forms.items()})})
    return built


def _make_optional(graph: Graph, encoder: Encoder) -> None:
    """An input with a default gets it as an initializer of one row, which stands for every row."""
    needed = next((name for name in graph.forms if name not in encoder.defaults), None)
    later, graph.nodes = graph.nodes, []
    for name, text in encoder.defaults.items():
        field = next(each for each in encoder.fields.values() if each.column == name)
        value = _as_input(field, text, graph.forms[name])
        graph.constants.append(numpy_helper.from_array(value, name))
        shape = graph.Concat(
            graph.Shape(needed or name, end=1), np.ones(value.ndim - 1, int), axis=0
        )
        whole = graph.Expand(name, shape)
        for node in later:
            node.input[:] = [whole if each == name else each for each in node.input]
    graph.nodes += later


def _as_input(field: Field, text: str, form: str) -> np.ndarray:
    column = Records.located(pa.table({field.column: [text]}), "", np.zeros(1))[field.column]
    if form == TEXT:
        return np.array(as_ids(column.values).to_pylist(), object)
    if isinstance(field, List):
        return np.array([field.split(column)[0].to_pylist()], object)
    if isinstance(field, Amount | Vector):
        return field.numbers(column)
    return as_times(column, getattr(field, "date_format", None))


def _export_head(model: Model, examples: list[Tensor], has_singles: bool) -> onnx.GraphProto:
    """The first two examples may be the single-valued fields', whose number is fixed."""
    free, fixed = torch.export.Dim.DYNAMIC, 2 * has_singles
    shapes = [{0: free}] * fixed + [{0: free, 1: free}] * (len(examples) - fixed)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It misses torchvision.
    with warnings.catch_warnings(action="ignore"):
        exported: Any = torch.onnx.export(
            Head(model).eval(), tuple(examples), dynamic_shapes=(tuple(shapes),),
            opset_version=OPSETS[""], dynamo=True, verbose=False,
        )  # fmt: skip
    return onnx.compose.add_prefix_graph(exported.model_proto.graph, " head")


def _input(name: str, form: str, rows: str) -> onnx.ValueInfoProto:
    kind = TensorProto.STRING if form in (TEXT, LIST, PAIRS) else TensorProto.DOUBLE
    shape = [rows, f"{name} items"] if form in WIDE else [rows]
    return helper.make_tensor_value_info(name, kind, shape, FORMS[form])


def _test_cases(encoder: Encoder, forms: dict[str, str]) -> dict[str, np.ndarray]:
    """Known, unknown and missing values at random."""
    generator, inputs = np.random.default_rng(0), {}
    for column, form in forms.items():
        fields = [field for field in encoder.fields.values() if column in field.columns]
        numeric = {form_of(field) for field in fields} & {NUMBER, TIME}
        cases: list[Any]
        if isinstance(vector := fields[0], Vector):
            numbers = generator.normal(vector.mean, vector.scale, (TEST_ROWS, vector.length))
            numbers[0] = numbers[1, 0] = np.nan
            inputs[column] = numbers
            continue
        if TIME in numeric:
            cases = [np.nan, *generator.uniform(8e8, 2e9, 50).round()]
        elif numeric:
            cases = [np.nan, -1e12, 0.0, 1e12, *(n for field in fields for n in _numbers(field))]
        else:
            cases = ["", "未知", "True", *(text for f in fields for text in _texts(f, column))]
        if numeric and form == TEXT:
            cases = ["", *(str(int(each)) for each in cases[1:])]
        if form == PAIRS:
            cases = [each and f"{each}:{generator.normal():.3f}" for each in cases]
        shape = (TEST_ROWS, 3) if form in WIDE else TEST_ROWS
        pool = np.array(cases, object if form in (TEXT, LIST, PAIRS) else float)
        inputs[column] = pool[generator.integers(0, len(pool), shape)]
    return inputs


def _numbers(field: Field) -> list[float]:
    return getattr(field, "edges", [getattr(field, k, 0.0) for k in ("low", "mean", "high")])


def _texts(field: Field, column: str) -> list[str]:
    known = vars(field).get("vocabulary", ["a", "7"])[:20]
    if isinstance(field, Cross):
        pairs = [each.split(ITEM) for each in known if ITEM in each]
        return [each[field.columns.index(column)] for each in pairs[:3]]
    if isinstance(field, Text):
        return [f"{a.capitalize()}, {b} x{a} {b}!" for a, b in zip(known, known[::-1], strict=True)]
    # Values that only resemble known ones show a field that maps its values before it looks.
    return known + [like for it in known[:5] for like in (f"{it}x", f"x{it}", it.swapcase())]
