"""Bringing checkpoints and run configs of format 1 up to format 2. The files are never changed."""

import json
import math
import unicodedata
from typing import Any

HEADERLESS = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
"""A model of format 1 that has these columns scores files without a header."""
CONFIG_FORMAT_1 = b"# fm-lightning run config, format 1"
CONFIG_DEFAULTS = {"model": {"members": 1}, "data": {"smooth": False, "clip": False}}
"""What a config that starts with that line means by leaving out the arguments that came later."""


def migrate_format_1(stored: dict[str, Any]) -> None:
    """Change our entry of the checkpoint in place."""
    head, end, split, rows, batch_size, classes, variant = stored.pop("trained_on")
    (regression, offset, scale), constant = stored.pop("link"), stored.pop("constant")
    task = "regression" if regression else "binary"
    stored |= {"task": [task, offset, scale, constant], "stepper": stored.pop("sampler", {})}
    stored |= {"field_penalties": {}, "adapts": False, "catalogue": None}
    stored |= {"experience": None, "warm": [False, None], "reference": None}
    # Of what the data meant, format 1 has only what the link shows.
    rate = 1.0 if regression else float(f"{math.exp(offset):.12g}")
    stored["provenance"] = {
        "options": {"task": task, "negative_rate": rate, "clip": False},
        "fingerprints": [[head, end, split]],
        "rows": rows,
        "batch_size": batch_size,
        "classes": classes,
        "variant": variant,
        "click_rate": None if regression else 1 / (1 + math.exp(offset - constant)),
        "headerless": HEADERLESS,
    }
    fields = json.loads(stored["encoder"]["fields"])
    for field in fields.values():
        if "vocabulary" in field:  # Under pyarrow 25 and older, accents were stored apart.
            field["vocabulary"] = [unicodedata.normalize("NFC", v) for v in field["vocabulary"]]
        if field["kind"] == "list":
            field["brackets"] = False
    stored["encoder"]["fields"] = json.dumps(fields)
    stored["format"] = 2
