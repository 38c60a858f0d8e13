"""Rows that are numbered features already."""

from typing import Any, ClassVar

from fm_lightning.data.dataset import LabelledTask
from fm_lightning.data.libsvm import LABEL
from fm_lightning.data.reading import SourceLike
from fm_lightning.datasets.table import Table


class LibSVM(Table):
    """Files of libsvm or libFM, `label index:value ...`, or of libffm, `label field:index:value`.

    Args:
        path: A file, a glob, a folder of parts, or a list of them.
        val_path: Validation rows, in place of a tenth of the training rows.
        test_path: Test rows, in place of a fifth of all rows.
        task: `binary` by default, with the labels 0/1 or -1/1. `regression` predicts a number.
        positive: The label that is a click, if it is not 1.
        threshold: The lowest label that is a click, if the label is a grade such as stars.
        batch_size: Rows in a training step. By default from 32 to 1,024, to suit the rows.
    """

    defaults: ClassVar[dict[str, Any]] = Table.defaults | {"label": LABEL}

    def __init__(
        self,
        path: SourceLike,
        val_path: SourceLike | None = None,
        test_path: SourceLike | None = None,
        task: LabelledTask | None = None,
        positive: int | None = None,
        threshold: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(path, val_path=val_path, test_path=test_path)
        self.parse_options = self.parse_options._replace(libsvm=True)

    def settled_options(self) -> dict[str, Any]:
        return {
            name: self.options[name] for name in ("task", "positive", "threshold", "batch_size")
        }
