"""`FMClassifier` and `FMRegressor`: `fit` and `Predictor` as scikit-learn estimators."""

import inspect
import io
import os
import shutil
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
from lightning.pytorch.utilities.seed import isolate_rng
from scipy import sparse
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor

from fm_lightning.data.dataset import LabelledTask
from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.datasets.table import Table
from fm_lightning.errors import InputError, InputWarning, require, suggest
from fm_lightning.experiment.fitting import fit
from fm_lightning.features.encoder import MOST_FIELDS
from fm_lightning.features.inferring import is_unique
from fm_lightning.features.kinds import Spec
from fm_lightning.features.matrices import LIBSVM, as_column
from fm_lightning.features.sparse import Sparse
from fm_lightning.models.base import Model
from fm_lightning.training.checkpoint import subclasses

LABEL, WEIGHT = "<label>", "<weight>"
OF_TABLE = {"fields", "ignore", "batch_size", "smooth"}
OF_FIT = {"model", "max_epochs", "patience", "accelerator", "random_state"}
_ONE_AT_A_TIME = threading.Lock()


class AllRows(Table):
    """None are kept for a test. A tenth validate, and each class keeps a row that trains."""

    def assign_splits(self, seen: np.ndarray | None) -> np.ndarray:
        labels = np.concatenate([self.labels_of(chunk) for chunk in self.chunks])
        order = np.random.default_rng(0).permutation(len(labels))
        order = order[labels[order].argsort(kind="stable")]
        splits = np.full(len(labels), TRAIN, np.uint8)
        if self.holds_out:
            splits[order[min(5, len(order) // 2) : -1 : 10]] = VAL
        return splits


class FMEstimator(BaseEstimator):
    """X is a frame with raw columns, an array, or a sparse matrix.

    A setting that is None has the default of the model, of `Table` or of `fit`.

    Args:
        model: FM, DeepFM, FwFM, DCNv2 or BayesianFM.
        random_state: The seed. None takes a new one for each fit.
    """

    task: ClassVar[LabelledTask]

    def __init__(
        self,
        model: str = "FM",
        *,
        rank: int | None = None,
        learning_rate: float | None = None,
        l2_linear: float | None = None,
        l2_factors: float | None = None,
        members: int | None = None,
        hidden: Sequence[int] | None = None,
        dropout: float | None = None,
        dense_learning_rate: float | None = None,
        cross_layers: int | None = None,
        sweeps: int | None = None,
        prior: float | None = None,
        history: dict[str, str] | None = None,
        fields: dict[str, Spec] | None = None,
        ignore: list[str] | None = None,
        batch_size: int | None = None,
        smooth: bool | None = None,
        max_epochs: int | None = None,
        patience: int | None = 3,
        accelerator: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        given = locals()
        for name in self._get_param_names():
            setattr(self, name, given[name])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fit(self, X: Any, labels: np.ndarray, sample_weight: Any) -> Self:
        model, rows = self._new_model(), self._rows(X, reset=True)
        check_consistent_length(range(len(rows)), labels)
        added, settings = {LABEL: labels}, {name: getattr(self, name) for name in OF_TABLE}
        weights = _check_sample_weight(sample_weight, labels, ensure_non_negative=True)
        if sample_weight is not None:
            added[WEIGHT], settings["weight"] = weights, WEIGHT
        if (count := len(kept := np.flatnonzero(weights))) < 3 or np.ptp(labels[kept]) == 0:
            what = "class" if self.task == "binary" else "value"
            found = f"n_samples = {count}, of one {what} or" if count < 3 else f"one {what} and"
            raise InputError(f"y has {found} nothing to learn from, where the weight is not zero.")
        if isinstance(rows, pd.DataFrame):
            settings["fields"] = self._amounts(rows) | (self.fields or {})
            rows = rows.assign(**added).iloc[kept]
        else:
            rows = pa.table([*rows.columns, *added.values()], [*rows.column_names, *added])
            rows = rows if count == len(rows) else rows.take(kept)
        options = {name: getattr(self, name) for name in ("max_epochs", "patience", "accelerator")}
        with _unnoticed() as folder:
            data = AllRows(rows, LABEL, task=self.task, **settings)
            run = fit(
                model,
                data,
                seed_everything=self._seed(),
                default_root_dir=folder,
                logger=False,
                enable_progress_bar=False,
                **options,
            )
            self.predictor_ = run.predictor
            self.predictor_.model.optimizer_state = {}
            shutil.rmtree(data.cache.folder, ignore_errors=True)
        return self

    def _new_model(self) -> Model:
        kinds = subclasses(Model)
        require(
            self.model in kinds, "model", self.model, f"known. {suggest(str(self.model), kinds)}"
        )
        given = {k: v for k, v in self.get_params().items() if k not in OF_TABLE | OF_FIT}
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() - inspect.signature(kinds[self.model]).parameters:
            raise InputError(f"{self.model} has no setting `{name}`. Leave it at None.")
        return kinds[self.model](**given)

    def _seed(self) -> int:
        if isinstance(self.random_state, np.random.RandomState):
            return int(self.random_state.randint(2**31))
        unset = self.random_state is None
        return int(np.random.default_rng().integers(2**31) if unset else self.random_state)

    def _rows(self, X: Any, reset: bool) -> Any:
        """A frame of pandas or a table of Arrow, with the columns that the model has."""
        is_frame = hasattr(X, "columns")
        if is_frame and not hasattr(X, "iloc"):
            X = pa.table(X).to_pandas()
        if not is_frame:
            if not sparse.issparse(X) and not hasattr(X, "dtype"):
                X = np.asarray(X)
            X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self.sparse_ = sparse.issparse(X) or (not is_frame and X.shape[1] > MOST_FIELDS)
        if self.sparse_:
            return pa.table(
                {LIBSVM: as_column(sparse.csr_array(check_array(X, accept_sparse="csr")))}
            )
        frame = X if is_frame else pd.DataFrame(X.toarray() if sparse.issparse(X) else X)
        return frame.set_axis(self._names(), axis=1).reset_index(drop=True)

    def _names(self) -> list[str]:
        usual = (f"x{at}" for at in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", usual))

    def _amounts(self, frame: pd.DataFrame) -> dict[str, Spec]:
        """In an array, whole numbers that never repeat are amounts. `Table` takes them for ids."""
        numbers = {} if hasattr(self, "feature_names_in_") else frame.select_dtypes("number")
        whole = (name for name in numbers if not (numbers[name] % 1).any())
        return {it: "bucketed" for it in whole if is_unique(numbers[it].value_counts().to_numpy())}

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "predictor_")
        return self.predictor_.predict(self._rows(X, reset=False))

    @property
    def intercept_(self) -> float:
        model = self.predictor_.model
        return model.task.output(model.table.bias).item()

    @property
    def weights_(self) -> pd.Series:
        """Each feature's w, by its name. A sparse matrix's are for its own, unscaled, values."""
        model = self.predictor_.model
        weights = model.table.linear.view(-1, model.members).mean(1, keepdim=True)
        return self._by_name(weights * model.task.scale)[0].rename("weight")

    @property
    def factors_(self) -> pd.DataFrame:
        """Each feature's v, likewise. The members' lie side by side, which makes one FM."""
        model = self.predictor_.model
        factors = model.table.factors.unflatten(0, (-1, model.members)).flatten(1)
        return self._by_name(factors * (model.task.scale / model.members) ** 0.5)

    def _by_name(self, numbers: Tensor) -> pd.DataFrame:
        encoder, frames = self.predictor_.model.encoder, []
        parts = numbers.detach().double().split(encoder.sizes)
        for (name, field), own in zip(encoder.fields.items(), parts, strict=True):
            if isinstance(field, Sparse):
                frame = pd.DataFrame(own[1:].numpy(), [f"x{each}" for each in field.labels()])
                frames.append(frame.div(field.scales, axis=0))
            else:
                frames.append(pd.DataFrame(own.numpy(), field.names(name)))
        return pd.concat(frames)


class FMClassifier(ClassifierMixin, FMEstimator):
    """For any two classes. For more, wrap it in `OneVsRestClassifier`."""

    task = "binary"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_classification_targets(y := _as_target(y))
        if (kind := type_of_target(y, input_name="y", raise_unknown=True)) != "binary":
            problem = f"Only binary classification is supported, and y is {kind}."
            raise InputError(f"{problem} Wrap it in OneVsRestClassifier.")
        self.classes_, labels = np.unique(y, return_inverse=True)
        return self._fit(X, labels, sample_weight)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.column_stack([1 - (scores := self._scores(X)), scores])

    def decision_function(self, X: Any) -> np.ndarray:
        """The logit of the second class."""
        return logit(self._scores(X).clip(1e-16, 1 - 1e-16))

    def predict(self, X: Any) -> np.ndarray:
        chosen = self._scores(X) > 0.5
        return self.classes_[chosen.astype(int)]


class FMRegressor(RegressorMixin, FMEstimator):
    """Its predictions stay within the training labels' range."""

    task = "regression"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, _as_target(y).astype(float), sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)


def _as_target(y: Any) -> np.ndarray:
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)


@contextmanager
def _unnoticed() -> Iterator[str]:
    """Yield a folder for a fit that leaves no trace. What it hides is shared by all threads."""
    with (
        _ONE_AT_A_TIME,
        TemporaryDirectory(prefix="fm-lightning-", ignore_cleanup_errors=True) as folder,
        isolate_rng(False),
        patch.dict(os.environ),  # Lightning notes its seed there.
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore", category=InputWarning),
    ):
        yield folder
