"""Dropout that is cheap on a CPU and that resumes exactly."""

import torch
from torch import Tensor, nn

LEVELS = 2**16


class Dropout(nn.Module):
    """Zero each input with probability `rate`, and scale up the rest.

    Random numbers are most of `nn.Dropout`'s cost, so each one drawn here decides four
    inputs. The masks follow from a counter in the state dict, not from the global generator,
    so a resumed run draws what an unbroken one would.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.dropped = min(round(rate * LEVELS), LEVELS - 1)
        self.counter = int(torch.randint(2**31, ()))

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.dropped):
            return inputs
        self.counter += 1
        generator = torch.Generator(inputs.device).manual_seed(self.counter)
        words = inputs.new_empty(-(-inputs.numel() // 4), dtype=torch.int64)
        draws = words.random_(-(2**63), None, generator=generator).view(torch.int16)
        kept = draws[: inputs.numel()].view_as(inputs) >= self.dropped - LEVELS // 2
        return inputs * kept.to(inputs.dtype).mul_(LEVELS / (LEVELS - self.dropped))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.counter)

    def set_extra_state(self, state: Tensor) -> None:
        self.counter = int(state)
