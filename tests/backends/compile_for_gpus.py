"""Build each Triton kernel's real binaries, which takes no GPU, and print their sizes.

It runs in a process of its own, since Triton either interprets or compiles.
"""

import runpy
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

KERNELS = runpy.run_path(Path(__file__).parents[2] / "fm_lightning/backends/triton/kernels.py")
TYPES = dict.fromkeys(["indices", "owners"], "*i32")
TYPES |= dict.fromkeys(["bounds", "places", "scalar_sums", "vector_sums"], "*i64")
TYPES |= dict.fromkeys(["rows", "singles", "fields", "first", "first_paired", "cells"], "i32")
TYPES |= dict.fromkeys(["epsilon", "pace", "fullness"], "fp32")
PLAIN = dict.fromkeys(["values", "bounds", "places", "vectors", "d_vectors", "weights"])
RICH = {"RANK": 10, "WIDTH": 16, "CELLS": 32, "LOGISTIC": True}

for name in ("look_up", "fm_gradients", "claim", "sum_gradients", "adagrad"):
    kernel = KERNELS[name]
    for capability, constants in ((80, RICH), (90, RICH), (80, RICH | PLAIN), (90, RICH | PLAIN)):
        own = {key: value for key, value in constants.items() if key in kernel.arg_names}
        types = {k: "constexpr" if k in own else TYPES.get(k, "*fp32") for k in kernel.arg_names}
        built = triton.compile(ASTSource(kernel, types, own), GPUTarget("cuda", capability, 32))
        print(name, capability, len(built.asm["cubin"]))
