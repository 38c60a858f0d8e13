"""Carrying a table over to an Encoder that knows more values."""

import torch
from torch import Tensor

from fm_lightning.features.encoder import Encoder


def old_rows(old: Encoder, new: Encoder) -> tuple[Tensor, Tensor]:
    """For each new feature, the old one that stood for its value, and whether that was its own.

    A value that is new was unknown before, so it starts from its field's unknown feature.
    """
    rows, own = [], []
    for offset, before, after in zip(old.offsets, old.sizes, new.sizes, strict=True):
        own.append(torch.arange(after) < before)
        rows.append(offset + torch.arange(after) * own[-1])
    return torch.cat(rows), torch.cat(own)
