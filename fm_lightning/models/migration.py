"""Bringing a checkpoint of format 1 up to format 2. The file itself is never changed."""

import json
import math
import unicodedata
from typing import Any


def migrate_format_1(stored: dict[str, Any]) -> None:
    """Change our entry of the checkpoint in place."""
    head, end, split, rows, batch_size, classes, variant = stored["trained_on"]
    regression, offset, _ = stored["link"]
    # Of what the data meant, format 1 has only what the link shows.
    options: dict[str, Any] = {"task": "regression"}
    click_rate = None
    if not regression:
        options = {"negative_rate": float(f"{math.exp(offset):.12g}")}
        click_rate = 1 / (1 + math.exp(offset - stored["constant"]))
    stored["trained_on"] = {
        "options": options,
        "fingerprints": [[head, end, split]],
        "rows": rows,
        "batch_size": batch_size,
        "classes": classes,
        "variant": variant,
        "click_rate": click_rate,
    }
    fields = json.loads(stored["encoder"]["fields"])
    for field in fields.values():
        if "vocabulary" in field:  # Under pyarrow 25 and older, accents were stored apart.
            field["vocabulary"] = [unicodedata.normalize("NFC", v) for v in field["vocabulary"]]
        if field["kind"] == "list":
            field["brackets"] = False
    stored["encoder"]["fields"] = json.dumps(fields)
    stored["format"] = 2
