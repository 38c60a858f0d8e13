"""Rules of the design that import-linter cannot state."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from samples import MODELS

import fm_lightning

PACKAGE = Path(fm_lightning.__file__).parent


def lines_with(pattern, folders="*", but=()):
    files = [file for folder in folders.split() for file in PACKAGE.glob(f"{folder}/**/*.py")]
    files += PACKAGE.glob("*.py") if folders == "*" else []
    assert files
    return [
        f"{file.relative_to(PACKAGE)}: {line.strip()}"
        for file in files
        if not file.relative_to(PACKAGE).as_posix().startswith(but)
        for line in file.read_text("utf-8").splitlines()
        if re.search(pattern, line)
    ]


def test_only_the_command_line_spells_a_flag():
    flag = r"(?<![\w-])--(?!logdir)[a-z]"  # That one is TensorBoard's.
    assert lines_with(flag, "cli")
    assert lines_with(flag, but=("cli/", "datasets/downloads.py")) == []  # That one runs pip.


def test_generic_code_names_no_data_set():
    assert lines_with("(?i)criteo|movielens", but=("cli/", "datasets/", "__init__.py")) == []


def test_the_data_side_never_reaches_for_the_model():
    assert lines_with(r"lightning_module|trainer\.model|pl_module", "data datasets features") == []


def test_models_holds_only_models():
    classes = {
        node.name
        for file in PACKAGE.glob("models/*.py")
        for node in ast.parse(file.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
    }
    assert classes == {"Model", "GradientModel", *(kind.__name__ for kind in MODELS)}


@pytest.mark.parametrize("command", ["--help", "--version", "cache"])
def test_a_light_command_imports_no_torch(command):
    code = "import sys, fm_lightning.cli.main as m; m.main(); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, command], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "fm-lightning" in done.stdout or "cache is in" in done.stdout
