"""Anyone's own log."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from fm_lightning.data.chunks import in_chunks
from fm_lightning.data.dataset import LabelledTask
from fm_lightning.data.hashing import hash_ids
from fm_lightning.data.labels import (
    as_weights,
)
from fm_lightning.data.provenance import Provenance
from fm_lightning.data.reading import SourceLike, find_sheets, title_of, with_defaults
from fm_lightning.data.sources import Delimited, Source
from fm_lightning.data.splits import TEST, TRAIN, VAL, SplitMethod
from fm_lightning.data.trials import are_rates, as_impressions
from fm_lightning.datasets import field_report
from fm_lightning.datasets.labelled import LabelledRows
from fm_lightning.errors import InputError, printable, require, warn
from fm_lightning.features.categories import Cross
from fm_lightning.features.encoder import MOST_FIELDS, Encoder
from fm_lightning.features.evidence import Evidence
from fm_lightning.features.field import Field
from fm_lightning.features.inferring import complete_fields, is_unique, spelt_like
from fm_lightning.features.kinds import Spec, from_spec, to_specs
from fm_lightning.features.matrices import is_matrix
from fm_lightning.features.rare_ids import with_label_counts
from fm_lightning.features.records import SOURCE, ParseOptions, Records, plain, position
from fm_lightning.features.sparse import sparse_fields

NO_LABEL = "For events that have no label, use Interactions in place of Table."
ROLES = {TRAIN: "", VAL: "validation ", TEST: "test "}


class Table(LabelledRows):
    """Your own table: CSV, TSV, JSON lines, Parquet or Feather, or rows in memory.

    With a trained model, an option that is not set is the one that the model was trained with.
    The paths, `encoding` and `columns` are not remembered.

    Args:
        path: A file, a glob, a folder of parts, or a list of them.
        label: The column to predict: 0/1, -1/1, true/false, yes/no, or any two values.
        positive: The label's value that is a click, if it is none of those.
        task: `binary` by default. `regression` predicts a number.
        fields: Kinds of field by name, such as {age: bucketed}. All others are inferred.
        ignore: Columns, or fields, to leave out.
        weight: A column of row weights, for the loss and every metric. '' is none.
        val_path: Validation rows, in place of a tenth of the training rows.
        test_path: Test rows, in place of a fifth of all rows.
        negative_rate: The share of its non-clicks that the log kept, 1 by default. Scores and
            metrics are brought back to the true scale.
        group_by: A column, such as the user, within whose groups the test AUROC is also given.
        batch_size: Rows in a training step. By default from 32 to 1,024, to suit the rows.
        split: Which rows are held out: `random` ones by default, the latest by `time`, whole
            `group`s, or the file's `tail`.
        split_by: The column for a split by time or group.
        decimal: The decimal mark. Needed only where 1,234 could be either.
        date_format: Such as %d/%m/%Y. Needed only where the dates leave it open.
        test_negative_rate: The share of its non-clicks that `test_path` kept, if it is not
            `negative_rate`. 1 is a file that was not sampled.
        smooth: Whether neighbouring buckets of a number share what they learn. By default they
            do, unless the log is large.
        clip: Whether predicted numbers stay within the training labels' range. True by default.
        encoding: That of the text files, if it is not UTF-8, such as cp1252.
        columns: The names of all columns, for text files with no header.
        threshold: The lowest label that is a click, if the label is a grade such as stars.
        trials: The column of impressions, if the label is a count of clicks or a rate. '' is none.
    """

    changes_fields = True
    defaults: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["label", "positive", "weight", "group_by", "split_by", "ignore"]),
        **dict.fromkeys(["decimal", "date_format", "threshold", "trials"]),
        "task": "binary",
        "negative_rate": 1.0,
        "batch_size": None,
        "clip": True,
        "split": "random",
    }

    def __init__(
        self,
        path: SourceLike,
        label: str | None = None,
        positive: str | int | bool | None = None,
        task: LabelledTask | None = None,
        fields: dict[str, Spec] | None = None,
        ignore: str | list[str] | None = None,
        weight: str | None = None,
        val_path: SourceLike | None = None,
        test_path: SourceLike | None = None,
        negative_rate: float | None = None,
        group_by: str | None = None,
        batch_size: int | None = None,
        split: SplitMethod | None = None,
        split_by: str | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        test_negative_rate: float | None = None,
        smooth: bool | None = None,
        clip: bool | None = None,
        encoding: str | None = None,
        columns: list[str] | None = None,
        threshold: float | None = None,
        trials: str | None = None,
    ) -> None:
        super().__init__(None, "random")
        require(isinstance(fields, dict | None), "data.fields", fields, "such as {age: bucketed}")
        if test_negative_rate is not None:
            _require_rate(test_negative_rate, "test_negative_rate")
            require(test_path is not None, "data.test_path", None, "given with test_negative_rate")
        self.paths = {TRAIN: path, VAL: val_path, TEST: test_path}
        self.test_negative_rate, self.smooth = test_negative_rate, smooth
        self.named = {str(k): from_spec(str(k), spec) for k, spec in (fields or {}).items()}
        self.parse_options = ParseOptions(encoding=encoding, columns=columns or ()).checked("data.")
        self.left_out: list[str] = []
        self.dropped: list[str] = []
        """Ignored columns that older models need, for the test and to recognize their rows."""
        if ignore is not None:
            names = [ignore] if isinstance(ignore, str | int) else ignore
            self.given["ignore"] = list(map(str, names))
        self.given |= {} if label is None else {"label": str(label)}
        self.given |= {"split_by": split_by} if split else {}
        self.use_options(self.options)

    @property
    def options(self) -> dict[str, Any]:
        """A field that is named comes back, though the old model ignored it."""
        options = super().options
        if options["ignore"] and "ignore" not in self.given:
            named = {plain(it) for name, f in self.named.items() for it in (name, *f.columns)}
            options["ignore"] = [name for name in options["ignore"] if plain(name) not in named]
        return options

    def remembered(self) -> dict[str, Any]:
        return self.options | ({"rates": self.rates} if self.trials else {})

    def use_options(self, options: dict[str, Any]) -> None:
        self.set_split(options["batch_size"], options["split"], options["split_by"])
        self.label, self.positive, self.task = (options[k] for k in ("label", "positive", "task"))
        self.weight, self.group_by = options["weight"], options["group_by"]
        self.ignore, self.clip = options["ignore"] or [], options["clip"]
        self.negative_rate = float(options["negative_rate"])
        self.threshold, self.trials = options["threshold"], options["trials"]
        spelling = {name: options[name] for name in ("decimal", "date_format")}
        self.parse_options = self.parse_options._replace(**spelling).checked("data.")
        self.headerless = list(self.parse_options.columns or self.earlier.headerless)
        _require_rate(self.negative_rate, "negative_rate")
        require(self.task in get_args(LabelledTask), "data.task", self.task, "binary or regression")
        require(
            isinstance(self.threshold, Real | None), "data.threshold", self.threshold, "a number"
        )
        ways = (self.positive is not None) + (self.threshold is not None) + bool(self.trials)
        if self.task == "regression" and (ways or self.group_by or min(self.negative_rates) < 1):
            options_named = "`data.positive`, threshold, trials, negative_rate and group_by"
            raise InputError(f"{options_named} are only for clicks.")
        if ways > 1:
            raise InputError("Set only one of `data.positive`, `data.threshold` and `data.trials`.")
        if self.trials and self.weight:
            raise InputError(
                "The impressions of `data.trials` are the weights. Set no `data.weight`."
            )

    def follow(self, earlier: Provenance, encoder: Encoder) -> None:
        kept = Encoder(self._unless_ignored(encoder.fields)).columns
        named = {plain(name) for field in self.named.values() for name in field.columns}
        former = (name for name in earlier.former_columns if plain(name) not in named)
        needed = dict.fromkeys([*encoder.columns, *former])
        if dropped := [name for name in needed if name not in [*kept, *self.dropped]]:
            self.dropped += dropped
            self._forget(*vars(self))
        super().follow(earlier, encoder)

    @property
    def title(self) -> str:
        return self.split_title(TRAIN)

    def split_title(self, split: int) -> str:
        path = self.paths[TRAIN] if self.paths[split] is None else self.paths[split]
        return title_of(path)

    # Reading

    @cached_property
    def inputs(self) -> dict[int, list[Source]]:
        if self.label is None:
            raise InputError(f"`data.label` must be the column to predict, not None. {NO_LABEL}")
        wanted = [self.label, *(name for field in self.named.values() for name in field.columns)]
        given = {split: path for split, path in self.paths.items() if path is not None}
        sources = {
            k: find_sheets(path, wanted, ROLES[k], self.parse_options) for k, path in given.items()
        }
        files = (file for some in sources.values() for source in some for file in source.files)
        for file, times in Counter(map(Path.resolve, files)).items():
            if times > 1:
                raise InputError(f"{file} is given twice: a row cannot train and be held out.")
        has = [plain(name) for name in sources[TRAIN][0].names]
        dropped_now = (name for name in self._earlier_encoder.columns if name in self.dropped)
        for name in (it for it in dropped_now if plain(it) not in has):
            harm = "so give only rows that it has not trained on. It is tested with blanks there"
            warn(f"Without the column {name!r} the old model's rows are not recognized, {harm}.")
        return {k: with_defaults(it, dict.fromkeys(self.dropped, "")) for k, it in sources.items()}

    def _own_name(self, name: str, option: str) -> str:
        """A column's name as the first file spells it."""
        first = self.inputs[TRAIN][0]
        if isinstance(first, Delimited) and re.match(r"\S+\s+\d+:\S+(\s|$)", first.names[0]):
            raise InputError(
                f"{first.title} has rows of index:value. Use LibSVM in place of Table."
            )
        unnamed = self.earlier.headerless and not self.parse_options.columns
        if unnamed and isinstance(first, Delimited) and option == "label":
            position(first.names, name, first.title, "If it has no header, give `data.columns`.")
        return first.own_name(name, option)

    @cached_property
    def roles(self) -> dict[str, str]:
        options = ("label", "weight", "trials", "group_by", "split_by")
        given = {option: getattr(self, option) for option in options}
        roles = {option: self._own_name(name, option) for option, name in given.items() if name}
        require(roles.get("trials") != roles["label"], "data.trials", self.trials, "another column")
        return roles | ({"weight": roles["trials"]} if self.trials else {})

    @cached_property
    def candidates(self) -> list[str]:
        skipped = {
            "",
            *map(plain, [self.roles["label"], self.roles.get("weight", ""), *self.ignore]),
        }
        return [name for name in self.inputs[TRAIN][0].names if plain(name) not in skipped]

    @cached_property
    def wanted(self) -> list[str]:
        for field in self.named.values():
            field.column = self._own_name(field.column, "fields")
            if isinstance(field, Cross):
                field.other = self._own_name(field.other, "fields")
            for role in ("label", "trials"):
                if self.roles.get(role) in field.columns:
                    raise InputError(f"`data.fields` cannot use the {role}, {self.roles[role]!r}.")
        for name in self.given.get("ignore", ()):
            known = [*self.inputs[TRAIN][0].names, *self.named, *self._earlier_encoder.fields]
            if plain(name) not in map(plain, [*known, *(self.earlier.options.get("ignore") or ())]):
                self._own_name(re.sub("_(hour|weekday|by_.+)$", "", name), "ignore")
        named = [name for field in self.named.values() for name in field.columns]
        return list(dict.fromkeys([*self.roles.values(), *self.candidates, *named, *self.dropped]))

    def sources(self) -> tuple[list[Path] | None, object]:
        sources = [source for some in self.inputs.values() for source in some]
        files = [file for source in sources for file in source.files]
        counts = {split: len(some) for split, some in self.inputs.items()}
        reading = self.parse_options.encoding, self.parse_options.columns
        dealing = self.trials and (self.roles, self.rates, self.split_method, self.parse_options)
        return files if len(files) == len(sources) else None, (
            self.wanted,
            counts,
            reading,
            dealing,
        )

    @cached_property
    def rates(self) -> bool:
        """With `trials`: whether the labels are rates, and not counts."""
        label = self.roles["label"]
        sources = [source for some in self.inputs.values() for source in some]
        labels = (it[label] for it in self._chunks(it for s in sources for it in s.read([label])))
        return are_rates(labels, self.earlier.options.get("rates", False))

    def read(self) -> Iterator[Records]:
        if not self.trials:
            for sources in self.inputs.values():
                yield from self._blocks(sources)
            return
        label, trials = self.roles["label"], self.roles["trials"]
        shared = [it for it in (TEST, VAL) if it not in self.inputs]
        for split, sources in self.inputs.items():
            held_out = shared if split == TRAIN and self.split_method == "random" else []
            for chunk in self._chunks(self._blocks(sources)):
                yield as_impressions(chunk, label, trials, self.rates, held_out)

    def _blocks(self, sources: list[Source]) -> Iterator[Records]:
        rows = 0
        for source in sources:
            for records in source.read(self.wanted):
                if isinstance(source, Delimited) and source.layout.skip and not rows:
                    field_report.refuse_headerless(records, self.roles["label"], source)
                rows += len(records)
                yield records
        if not rows:
            raise InputError(f"{sources[0].title} has no rows.")

    def _chunks(self, blocks: Iterator[Records]) -> Iterator[Records]:
        return (replace(it, parse_options=self.parse_options) for it in in_chunks(blocks))

    def rows_to_score(self, encoder: Encoder) -> Iterator[Records]:
        """The rows of `path`, which need no label."""
        sources = find_sheets(self.paths[TRAIN], encoder.columns, options=self.parse_options)
        sources = with_defaults(sources, encoder.defaults)
        return self._chunks(block for each in sources for block in each.read(encoder.columns))

    def given_splits(self) -> dict[int, slice]:
        spans, stop = {}, sum(map(len, self.chunks))
        for split in (each for each in (TEST, VAL) if each in self.inputs):
            rows = sum(self._rows_of_sources[source.place] for source in self.inputs[split])
            spans[split], stop = slice(stop - rows, stop), stop - rows
        return spans

    @cached_property
    def _rows_of_sources(self) -> Counter[str]:
        rows: Counter[str] = Counter()
        for column in (chunk[SOURCE] for chunk in self.chunks):
            rows.update(dict(zip(column.values.to_pylist(), column.counts.tolist(), strict=True)))
        return rows

    # Fields

    def choose_fields(self, sample: Records) -> dict[str, Field]:
        if len(self.candidates) > MOST_FIELDS:
            raise InputError(f"{self.title} has over {MOST_FIELDS:,} columns. Use `data.ignore`.")
        weights = as_weights(sample[self.roles["weight"]]) if "weight" in self.roles else None
        evidence = Evidence(self.labels_of(sample), weights)
        if is_matrix(sample.table[first := (self.candidates or sample.names)[0]].type):
            return self.named or sparse_fields(first, sample, self.chunks)
        given = self.named, self.candidates, sample
        fields, self.left_out = complete_fields(*given, evidence, self._is_unique)
        if not (fields := self._unless_ignored(fields)):
            raise InputError(f"{self.title} has no column to learn from.")
        if self.task == "binary" and weights is None and not self.is_large(len(fields)):
            inferred = {name: field for name, field in fields.items() if name not in self.named}
            counting = with_label_counts(inferred, sample, evidence.labels)
            fields |= {
                k: f for k, f in self._unless_ignored(counting).items() if k not in self.named
            }
        # By name, so that the order of the file's columns makes no difference.
        return dict(sorted(fields.items(), key=lambda item: plain(item[0])))

    def _is_unique(self, name: str) -> bool:
        """Check on all training rows, since ids that recur in a large log may not in a sample."""
        hashes = np.concatenate([hash_ids(each[name]) for each in self.training_rows("counting")])
        return is_unique(np.unique(hashes, return_counts=True)[1])

    def asked_fields(self, encoder: Encoder) -> dict[str, Field]:
        """The fields that options name, and the model's own in place of any inferred ones."""
        _ = self.wanted  # It spells the named fields' columns as the file does.
        named = {k: spelt_like(field, encoder.fields.get(k)) for k, field in self.named.items()}
        return self._unless_ignored(encoder.fields | named)

    def _unless_ignored(self, fields: dict[str, Field]) -> dict[str, Field]:
        ignored = set(map(plain, self.ignore))
        return {k: f for k, f in fields.items() if ignored.isdisjoint(map(plain, [k, *f.columns]))}

    def show_fields(self) -> None:
        labels = self.labels_of(self.sample)
        high = labels > np.median(labels) if self.task == "regression" else labels
        field_report.warn_of_leaks(self.encoder, self.sample, high)
        headers = [source.names for some in self.inputs.values() for source in some]
        left_out = field_report.describe_left_out(self.left_out, headers)
        validation = self.encoded(self.encoder).splits[VAL]
        fields = field_report.describe_fields(self.encoder, self.sample, validation)
        if self.trials:
            counts = (f"{self.encoded(self.encoder).events(it):,.0f}" for it in (TRAIN, VAL, TEST))
            left_out.append("The splits have {}, {} and {} impressions.".format(*counts))
        print(printable("\n".join(["", fields, *left_out])))

    def settled_options(self) -> dict[str, Any]:
        inferred = {"fields": to_specs(self.fields), "ignore": self.ignore + self.left_out}
        return self.options | inferred


def _require_rate(rate: float, option: str) -> None:
    require(0 < rate <= 1, f"data.{option}", rate, "above 0, up to 1")
