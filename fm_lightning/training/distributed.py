"""Keeping the table the same in several processes.

DDP averages the dense gradients. The table's are sparse, and NCCL has no sparse all-reduce, so
each process sends its own to all others, and all take the same step.
"""

import torch
from torch import Tensor, distributed

from fm_lightning.backends.deferred import DeferredTable, Pending
from fm_lightning.nn.table import EmbeddingTable

NOT_FOR_DDP = ("table.linear", "table.factors", "table.charges")


@torch.no_grad()
def make_equal(table: EmbeddingTable) -> None:
    for parameter in table.parameters():
        distributed.broadcast(first := parameter.contiguous(), 0)
        parameter.copy_(first)


def share_gradients(table: EmbeddingTable) -> None:
    """Replace the table's gradients with their mean over all processes."""
    if isinstance(table, DeferredTable):
        table.pending = tuple(map(_for_whole_batch, table.pending))
    for parameter in (table.linear, table.factors):
        if parameter.grad is None:
            continue
        summed = parameter.grad.coalesce()
        rows, gradients = summed.indices()[0], summed.values() / distributed.get_world_size()
        most = rows.new_tensor(len(rows))
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
        # All must send as many. The padding adds nothing to row 0.
        gathered = _gather(rows, int(most))[None], _gather(gradients, int(most))
        parameter.grad = torch.sparse_coo_tensor(*gathered, parameter.shape, check_invariants=False)


def _for_whole_batch(mine: Pending) -> Pending:
    """Every process has all rows of the batch, so only the gradients in their outputs are sent."""
    batch, totals, *gradients = mine
    assert batch.whole is not None
    parts = [totals, *(each / distributed.get_world_size() for each in gradients)]
    widths = [each.shape[1:].numel() for each in parts]
    sent = torch.cat([it.reshape(len(it), n) for it, n in zip(parts, widths, strict=True)], 1)
    whole = _gather(sent, len(sent))[: len(batch.whole.labels)].split(widths, 1)
    shaped = (it.reshape(len(it), *own.shape[1:]) for it, own in zip(whole, parts, strict=True))
    return Pending(batch.whole, *(each.contiguous() for each in shaped))


def _gather(mine: Tensor, length: int) -> Tensor:
    padded = mine.new_zeros(length, *mine.shape[1:])
    padded[: len(mine)] = mine
    everyones = [torch.empty_like(padded) for _ in range(distributed.get_world_size())]
    distributed.all_gather(everyones, padded)
    return torch.cat(everyones)
