"""Keeping the table the same in several processes.

DDP averages the dense gradients. The table's are sparse, and NCCL has no sparse all-reduce, so
each process sends the rows that it touched to all others, and all take the same step.
"""

import torch
from torch import Tensor, distributed

from fm_lightning.nn.table import EmbeddingTable

NOT_FOR_DDP = ("table.linear", "table.factors", "table.inverse_frequency")


def make_equal(table: EmbeddingTable) -> None:
    for parameter in table.parameters():
        distributed.broadcast(parameter.detach(), 0)


def share_gradients(table: EmbeddingTable) -> None:
    """Replace the sparse gradients with their mean over all processes."""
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


def _gather(mine: Tensor, length: int) -> Tensor:
    padded = mine.new_zeros(length, *mine.shape[1:])
    padded[: len(mine)] = mine
    everyones = [torch.empty_like(padded) for _ in range(distributed.get_world_size())]
    distributed.all_gather(everyones, padded)
    return torch.cat(everyones)
