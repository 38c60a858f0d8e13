"""Many steps of any model in one call, replayed as a CUDA graph.

A step is dozens of small kernels, and launching them from Python takes longer than they run.
A graph launches all at once. It freezes every Python number, so those that change between calls,
the learning rates and the places of dropout's masks, are handed to it in tensors.
"""

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.errors import warn
from fm_lightning.nn.mlp import Masks
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.training.steppers import AutogradStepper, Step, Stepper

MOST_GRAPHS = 8


@dataclass
class Recording:
    """The steps on batches of one shape."""

    places: list[Tensor]
    """For each of the model's Masks, where the masks that these steps use begin."""
    graph: "torch.cuda.CUDAGraph | None" = None
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    kept: Sequence[Tensor] = ()
    """Other tensors whose addresses the graph holds."""


@dataclass
class ReplayStepper(Stepper):
    """It takes plain steps when it first meets a shape, and from then on replays them.

    That first run is the warm-up which a capture needs: it compiles the kernels and makes Adam's
    state. So no step is thrown away.
    """

    single: AutogradStepper
    optimizer: AdagradAdam
    batch_size: int
    masks: Sequence[Masks] = ()
    fused: bool = False
    """Whether the kernels take a plain FM's whole step, with no autograd."""
    captures: bool = True
    recordings: dict[Hashable, Recording] = field(default_factory=dict)

    def __post_init__(self) -> None:
        bias = self.single.table.bias
        # PyTorch's own stream for captures is on whichever GPU the process used first.
        self.stream = torch.cuda.Stream(bias.device) if bias.is_cuda else None
        self.rates = [bias.new_zeros(()) for _ in self.optimizer.param_groups]

    def step(self, batch: Batch) -> Step:
        batch = batch.packed(self.batch_size)
        for rate, group in zip(self.rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        shapes = *(each.shape for each in _tensors(batch)), batch.lists and batch.lists.room
        recording = self.recordings.get(shapes)
        if self.captures and recording and not recording.graph:
            self._capture(recording, batch)
        if self.captures and recording:
            raw, penalties = self._replay(recording, batch)
        else:
            raw, penalties = self._warm_up(shapes, batch)
        return Step(raw, batch.labels, batch.weights, penalties, batches=len(raw) / self.batch_size)

    def _warm_up(self, shapes: Hashable, batch: Batch) -> Sequence[Tensor]:
        before = [each.counter for each in self.masks]
        outputs = self._take_steps(batch)
        if len(self.recordings) < MOST_GRAPHS:
            used = (each.counter - count for each, count in zip(self.masks, before, strict=True))
            places = [batch.labels.new_zeros(count, 1, dtype=torch.int64) for count in used]
            self.recordings[shapes] = Recording(places)
        return outputs

    def _capture(self, recording: Recording, batch: Batch) -> None:
        """Record the steps without taking them. If that fails, all later ones are plain."""
        inputs, collects = batch.apply(torch.clone), gc.isenabled()
        pool = next((each.graph.pool() for each in self.recordings.values() if each.graph), None)
        for masks, places in zip(self.masks, recording.places, strict=True):
            masks.planned = iter(places.unbind())
        gc.disable()  # Freeing an earlier fit's graph during a capture would break it.
        try:
            with _capturing(graph := torch.cuda.CUDAGraph(), pool, self.stream):
                recording.outputs = self._take_steps(inputs)
            recording.graph, recording.inputs = graph, _tensors(inputs)
            recording.kept = [each.drawn for each in self.masks]
        except RuntimeError as error:
            warn(
                f"The steps cannot be replayed as a CUDA graph, so they are slower: {error!s:.200}"
            )
            self.captures = False
            self.optimizer.zero_grad()
            vars(self.single.table).pop("pending", None)
        finally:
            if collects:
                gc.enable()
            for masks in self.masks:
                masks.planned = None

    def _replay(self, recording: Recording, batch: Batch) -> Sequence[Tensor]:
        assert recording.graph
        for fixed, new in zip(recording.inputs, _tensors(batch), strict=True):
            fixed.copy_(new, non_blocking=True)
        for masks, places in zip(self.masks, recording.places, strict=True):
            planned = torch.tensor([masks.next_place() for _ in range(len(places))])
            places.copy_(planned[:, None], non_blocking=True)
        recording.graph.replay()
        return [each.clone() for each in recording.outputs]  # The next replay overwrites them.

    def _take_steps(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The raw outputs and the steps' penalties."""
        size, device, raws, penalties = self.batch_size, batch.labels.device.type, [], []
        if self.fused:
            with self.optimizer.capturable(self.rates):
                adagrad = self.optimizer.adagrad()
                return self.single.table.train_fm(batch, self.single.task, size, *adagrad)
        half = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        for start in range(0, len(batch.labels), size):
            some = batch.take(slice(start, start + size))
            # Autocast's cache would keep the first step's weights for all of the call.
            with torch.autocast(device, *half, cache_enabled=False):
                step = self.single.step(some._replace(fullness=len(some.labels) / size))
            assert step.loss is not None
            assert step.penalties is not None
            with torch.autocast(device, enabled=False), self.optimizer.capturable(self.rates):
                step.loss.backward()
                self.optimizer.step()
            self.optimizer.zero_grad()
            raws.append(step.raw)
            penalties.append(step.penalties)
        return torch.cat(raws), torch.cat(penalties)


@contextmanager
def _capturing(graph: "torch.cuda.CUDAGraph", pool: Any, stream: Any) -> Iterator[None]:
    """The outer block restores the present stream, which a capture that fails would not."""
    with (
        torch.cuda.stream(None if stream is None else torch.cuda.current_stream(stream.device)),
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
    ):
        yield


def _tensors(batch: Batch) -> list[Tensor]:
    return [each for each in (*batch, *(batch.lists or ())) if isinstance(each, Tensor)]
