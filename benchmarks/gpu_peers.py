"""torchfm and compiled PyTorch in a bare loop over rows that are on the GPU. It prints JSON.

python gpu_peers.py WORK (torchfm | compiled) (FM | DeepFM) [DEVICE]
"""

import json
import sys
import time

import numpy as np
import torch
from peers import BATCH, DROPOUT, HIDDEN, RANK, deep_model
from sklearn.metrics import roc_auc_score
from torch import nn

EPOCHS = 4


class Plain(nn.Module):
    def __init__(self, sizes, deep):
        super().__init__()
        self.register_buffer("offsets", torch.tensor(np.cumsum(sizes) - sizes))
        self.linear, self.factors = nn.Embedding(sum(sizes), 1), nn.Embedding(sum(sizes), RANK)
        nn.init.zeros_(self.linear.weight)
        nn.init.normal_(self.factors.weight, std=0.01)
        self.bias, self.mlp, widths = (
            nn.Parameter(torch.zeros(1)),
            None,
            [len(sizes) * RANK, *HIDDEN],
        )
        if deep:
            self.mlp = nn.Sequential()
            for inputs, outputs in zip(widths, HIDDEN, strict=False):
                self.mlp.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(DROPOUT)])
            self.mlp.append(nn.Linear(HIDDEN[-1], 1))

    def forward(self, x):
        vectors = self.factors(x + self.offsets)
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        logits = self.bias + self.linear(x + self.offsets).sum((1, 2)) + pairs
        return (logits + self.mlp(vectors.flatten(1))[:, 0] if self.mlp else logits).sigmoid()


def make(peer, kind, sizes):
    if peer == "compiled":
        return Plain(sizes, deep=kind == "DeepFM")
    if kind == "DeepFM":
        return deep_model("torchfm", sizes)[0]
    np.long = np.int64
    from torchfm.model.fm import FactorizationMachineModel

    return FactorizationMachineModel(sizes, RANK)


def measure(work, peer, kind, device="cuda"):
    """Each epoch's seconds, and the test AUROC after the one that did best on validation."""
    torch.set_float32_matmul_precision("high")
    data = {k: torch.from_numpy(v).to(device) for k, v in np.load(f"{work}/encoded.npz").items()}
    x = {part: (data[f"{part}_x"] - data["offsets"]).long() for part in ("train", "val", "test")}
    model = make(peer, kind, data["sizes"].tolist()).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def loss(rows, labels):
        return nn.functional.binary_cross_entropy(model(rows), labels)

    @torch.no_grad()
    def auroc(part):
        scores = torch.cat([model.eval()(rows) for rows in x[part].split(BATCH)])
        return roc_auc_score(data[f"{part}_y"].cpu(), scores.cpu())

    loss = torch.compile(loss, mode="reduce-overhead") if peer == "compiled" else loss
    seconds, aurocs = [], []
    for _ in range(EPOCHS):
        model.train()
        start = time.perf_counter()
        for rows in torch.randperm(len(x["train"]), device=device).split(BATCH):
            optimizer.zero_grad()
            loss(x["train"][rows], data["train_y"][rows]).backward()
            optimizer.step()
        next(model.parameters()).sum().item()  # This waits for the GPU.
        seconds.append(time.perf_counter() - start)
        aurocs.append((auroc("val"), auroc("test")))
    return {"seconds": seconds, "auroc": max(aurocs)[1]}


if __name__ == "__main__":
    print("\n" + json.dumps(measure(*sys.argv[1:])))
