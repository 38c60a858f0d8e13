import gzip
from pathlib import Path

import pandas as pd
import pytest
from samples import assert_same

from fm_lightning import Criteo, InputError
from fm_lightning.datasets.criteo import COLUMNS, COUNTS


def batch(path):
    data = Criteo(str(path))
    return data.encoded(data.encoder).splits[0].as_batch()[::3]  # The indices and the labels.


def as_kaggle(frame):
    return frame.rename(columns={"label": "Label"}).rename_axis("Id").to_csv()


def as_tutorial(frame):
    return frame.astype(dict.fromkeys(COUNTS, float)).to_csv(index=False)


def as_original(frame):
    return frame.to_csv(sep="\t", header=False, index=False)


def with_trailing_tabs(frame):
    return as_original(frame.assign(nothing=""))


def as_spreadsheet(frame):
    text = frame.rename(columns=lambda name: f"{name.swapcase()} ").to_csv(sep=";", index=False)
    return "\ufeffClicks;;\n\n" + text.replace("\n", "\r\n") + ";" * 39 + "\r\n  \r\n"


@pytest.mark.parametrize(
    "layout", [as_original, with_trailing_tabs, as_kaggle, as_tutorial, as_spreadsheet]
)
@pytest.mark.parametrize("name", ["log.txt", "log.txt.gz"])
def test_every_layout_gives_the_same_batch(click_log, layout, name):
    content = layout(pd.read_csv(click_log, sep="\t", names=COLUMNS, dtype=str)).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert_same(batch(name), batch(click_log))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("log.txt", lambda text: b"", r"log\.txt is empty"),
        ("log.txt", lambda text: text[:-100], r"log\.txt, line 1500: \d+ columns where 40"),
        ("log.txt", lambda text: text.rstrip(b"\t\n")[:-3], r"log\.txt, line 1500: "),
        ("log.txt", lambda text: text[2:], r"log\.txt, line 1: 39 columns where 40"),
        ("log.txt", lambda text: b"\n\n7" + text[1:], r"line 3: column 'label' has '7'"),
        (
            "log.txt",
            lambda text: b" \n" + text[:2] + b"x" + text[2:],
            r"line 2: column 'I1' has 'x",
        ),
        ("log.txt", lambda text: text[:-1] + b"\xe9\n", r"line 1500: not UTF-8"),
        ("log.txt", lambda text: text.decode().encode("utf-16"), r"log\.txt, line \d+: not UTF-8"),
        ("log.txt", lambda text: b"label,I1\n1,2\n", r"log\.txt has no column 'I2'"),
        ("log.txt", lambda text: ",".join(COLUMNS).encode() + b"\n", r"log\.txt has no rows"),
        ("log.gz", lambda text: gzip.compress(text)[:-900], r"log\.gz cannot be read: Truncated"),
    ],
)
def test_a_damaged_file_is_named(click_log, name, damage, message):
    Path(name).write_bytes(damage(Path(click_log).read_bytes()))
    with pytest.raises(InputError, match=message):
        batch(name)


def test_a_missing_file_is_named_and_leaves_no_run_behind(refusal):
    message = refusal("fit", "--model", "FM", "--data", "Criteo", "--data.path", "nope.txt")
    assert "nope.txt does not exist" in message
    assert not Path("runs").exists()
