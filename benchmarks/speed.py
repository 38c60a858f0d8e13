"""`make bench`: us and the peers, turn and turn about, on a generated log.

python benchmarks/speed.py [SECTION ...]
"""

import json
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.csv
import pyarrow.dataset
import torch
from harness import HERE, WORK, environment, header, ours, peer, row, spread, timed

from fm_lightning.datasets.criteo import CATEGORIES, COLUMNS
from fm_lightning.datasets.generated import write_click_log

REPEATS = 3
LOG = WORK / "generated-1m.txt"
TRAINING_ROWS = 720_000
XLEARN_SETTINGS = [(0.02, 0.005), (0.03, 0.002), (0.03, 0.005), (0.03, 0.01), (0.05, 0.005)]
CRITEO = ["--data=Criteo", f"--data.path={LOG}", "--patience=null", "--trainer.accelerator=cpu"]
TUNED = ["--model.learning_rate=0.02", "--model.l2_linear=1e-5", "--model.l2_factors=1e-4"]
DEEPFM = ["--model=DeepFM", *TUNED, "--model.hidden=[400,400,400]", "--model.dropout=0.1"]
DEEPFM += ["--model.learning_rate=0.01"]  # The best of five on the validation rows.
RATIOS = {}


def duration(seconds):
    return f"{seconds:.2f} s" if seconds > 0.05 else f"{1000 * seconds:.2f} ms"


def compare(work, name, pairs, results=(), per_second=False):
    """Each pair is our seconds and theirs, taken in turn. `results` are one of each side's."""
    RATIOS[f"{work}\nagainst {name}"] = ratios = [theirs / mine for mine, theirs in pairs]
    middles = map(median, zip(*pairs, strict=True))
    shown = [f"{TRAINING_ROWS / s:,.0f} rows/s" if per_second else duration(s) for s in middles]
    row(work, name, *shown, spread(ratios), ", ".join(f"{each['auroc']:.4f}" for each in results))


def fit_fm(batch, epochs, job="fit"):
    size = f"--data.batch_size={batch}", f"--trainer.max_epochs={epochs}"
    return ours(job, WORK, "--model=FM", *TUNED, *CRITEO, *size)


@cache
def tuned_xlearn(work=WORK):
    """Its best settings on the validation rows, and their AUROC there after each epoch."""
    tried = {each: peer("xlearn_fm", work, *each, 3)["val"] for each in XLEARN_SETTINGS}
    return max(tried.items(), key=lambda each: max(each[1]))


def fm():
    best, aurocs = tuned_xlearn()
    epochs = 1 + aurocs.index(max(aurocs))
    needed = next(n for n in range(1, 9) if fit_fm(1024, n)["val"] >= max(aurocs))
    runs = [
        (
            fit_fm(1024, needed),
            fit_fm(4096, 5),
            peer("xlearn_fm", WORK, *best, epochs),
            fit_fm(1024, 5, "fit_and_save"),
        )
        for _ in range(REPEATS)
    ]
    short, long, xlearn, saving = zip(*runs, strict=True)
    for work, results, summary in (
        ("FM, training at batch 4,096", long, median),
        ("FM, training at the default batch, with saving", saving, median),
        ("FM, time to xLearn's best AUROC", short, sum),
    ):
        pairs = [
            [summary(it["seconds"]) for it in pair] for pair in zip(results, xlearn, strict=True)
        ]
        compare(work, "xLearn", pairs, (results[0], xlearn[0]), per_second=summary is median)


def whole_command():
    """Each side is one process, from the raw file with nothing cached to a tested model."""
    jobs = {
        "xLearn": ("with_xlearn", LOG, WORK, *tuned_xlearn()[0]),
        "LightGBM": ("with_lightgbm", LOG, WORK),
        "Vowpal Wabbit": ("with_vowpal_wabbit", LOG, WORK),
    }
    for name, words in jobs.items():
        mine = timed(ours, "whole", WORK, LOG, "--final=false", cold=True)
        theirs = timed(peer, *words, script="whole.py")
        pairs = [(mine["process"], theirs["process"])]
        compare("The whole command, raw file to tested FM", name, pairs, (mine, theirs))
    seconds = timed(ours, "whole", WORK, LOG, cold=True)["process"]
    row("The same with the final weights", "", duration(seconds), "", "", "")


def gpu():
    """Each side's best epoch of four at batch 4,096, which leaves compiling and capturing out."""
    if not torch.cuda.is_available():
        return row("On a GPU", "", "Not measured: there is none", "", "", "")
    options = (
        *CRITEO,
        "--trainer.accelerator=cuda",
        "--data.batch_size=4096",
        "--trainer.max_epochs=4",
    )
    for kind, model in (("FM", ["--model=FM", *TUNED]), ("DeepFM", DEEPFM)):
        mine = ours("fit", WORK, *model, *options)
        for name, title in (("torchfm", "torchfm"), ("compiled", "compiled PyTorch")):
            theirs = peer(WORK, name, kind, script="gpu_peers.py")
            pairs = [(min(mine["seconds"]), min(theirs["seconds"]))]
            compare(f"{kind} on a GPU", title, pairs, (mine, theirs), per_second=True)


def deepfm():
    options = *DEEPFM, *CRITEO, "--data.batch_size=4096", "--trainer.max_epochs=1"
    names = "DeepCTR-Torch", "torch-rechub", "torchfm"
    theirs = {name: [peer("deepfm", WORK, name)] for name in names}
    fastest = min(names, key=lambda name: theirs[name][0]["seconds"])
    mine = [ours("fit", WORK, *options)]
    for _ in range(REPEATS - 1):
        theirs[fastest].append(peer("deepfm", WORK, fastest))
        mine.append(ours("fit", WORK, *options))
    for name, results in theirs.items():
        pairs = [(a["seconds"][0], b["seconds"]) for a, b in zip(mine, results, strict=False)]
        compare("DeepFM, one epoch", name, pairs, (mine[0], results[0]), per_second=True)


def files():
    pairs = [
        (ours("encode", LOG, cold=True)["seconds"], peer("encode", LOG)["seconds"])
        for _ in range(REPEATS)
    ]
    compare("Raw file to indices", "pandas, LabelEncoder", pairs)
    best, output = fit_fm(1024, 1)["best"], WORK / "scores.csv"
    pairs = [
        (ours("predict", best, LOG, output)["seconds"], peer("predict", LOG, output)["seconds"])
        for _ in range(REPEATS)
    ]
    compare("Raw file to scores file", "pandas, dicts, torchfm", pairs)


@cache
def libsvm_files():
    """A folder whose train.svm and val.svm have 1M rows together."""
    if not (work := WORK / "libsvm").joinpath("splits.npy").exists():
        write_click_log(work / "generated.txt", 1_250_000)
        ours("hand_over", work / "generated.txt", work)
    return work


def libsvm():
    best, aurocs = tuned_xlearn(work := libsvm_files())
    for title, options, epochs in (
        ("at xLearn's best AUROC", [*TUNED, "--trainer.max_epochs=1"], 1 + np.argmax(aurocs)),
        ("at the defaults", [], 0),
    ):
        runs = [
            (
                ours("from_libsvm", work, "weights", *options, cold=True),
                peer("xlearn_whole", work, *best, epochs),
                ours("from_libsvm", work, "whole", *options, cold=True),
            )
            for _ in range(REPEATS)
        ]
        for at, extent in ((0, "weights"), (2, "test and plots")):
            pairs = [(run[at]["seconds"], run[1]["seconds"]) for run in runs]
            results = runs[0][at], runs[0][1]
            compare(f"libsvm files to {extent}, {title}", "xLearn", pairs, results)


def bayesian():
    """Rank 10 and 200 sweeps. Ours includes the search for its prior."""
    root = os.environ.get("FM_LIGHTNING_TEST_DATA", str(HERE.parent / "data"))
    for name, context, history in (
        ("ids", False, "{}"),
        ("context", True, "{}"),
        ("context and histories", True, '{"user": "movie", "movie": "user"}'),
    ):
        settings = json.dumps({"root": root, "context": context})
        ours("hand_over_table", WORK, "MovieLens", settings, history)
        model = "--model=BayesianFM", f"--model.history={history}"
        data = "--data=MovieLens", f"--data.root={root}", f"--data.context={json.dumps(context)}"
        mine = ours("measure", WORK, 1 + REPEATS, *model, *data)[1:]
        theirs = peer("myfm_gibbs", WORK, REPEATS)
        pairs = [(a["seconds"], b["seconds"]) for a, b in zip(mine, theirs, strict=True)]
        compare(f"BayesianFM, MovieLens with {name}", "myFM", pairs, (mine[0], theirs[0]))


def serving():
    if not (log := WORK / "generated-2m.txt").exists():
        write_click_log(log, 2 * 10**6)
    runs = [(ours("one_row", log, WORK, 1), peer("deepctr_row", 25_000)) for _ in range(REPEATS)]
    features = f"{runs[0][0]['features']:,} features"
    for way, name in (("onnx", "ONNX Runtime"), ("python", "Predictor.predict")):
        pairs = [(a[way], b["seconds"]) for a, b in runs]
        compare(f"One raw row, {name}, {features}", "DeepCTR-Torch", pairs)
    seconds = ours("top_ten")
    compare("Top 10 of 100,000 for 1,000 users", "scoring every pair", [tuple(seconds.values())])


def choosing():
    header("FM on the 1M-row log, 6 epochs", "Seconds in `Trainer.fit`")
    options = "--model=FM", *CRITEO, "--trainer.max_epochs=6"
    for name, given in (("Settings given", TUNED), ("Settings that choose themselves", [])):
        results = ours("measure", WORK, 1 + REPEATS, *options, *given)[1:]
        row(name, spread([each["seconds"] for each in results]))


def scale():
    """One epoch from the raw file, with nothing cached."""
    header("Command", "1M rows", "10M rows", "Memory ratio", "Time ratio")
    with_few, with_many = at_scale(1), at_scale(10)
    for command, small in with_few.items():
        large = with_many[command]
        cells = (f"{each['seconds']:.1f} s, {each['megabytes']:,.0f} MB" for each in (small, large))
        ratios = (f"{large[key] / small[key]:.2f}" for key in ("megabytes", "seconds"))
        row(command, *cells, *ratios)


def at_scale(millions):
    """Tables have hashed categories, and the libsvm file repeats, so the model keeps its size."""
    if not (path := WORK / f"generated-{millions}m.tsv").exists():
        write_click_log(path, millions * 10**6, header=COLUMNS)
    table = "--data=Table", "--data.label=label"
    table += (f"--data.fields={dict.fromkeys(CATEGORIES, 'hashed')}",)
    with TemporaryDirectory(dir=WORK) as folder:

        def fit(path, *data):
            run = "--trainer.max_epochs=1", f"--trainer.default_root_dir={folder}", "--name=run"
            run += "--final=false", "--trainer.accelerator=cpu", f"--data.path={path}"
            return ours("watched", "fit", "--model=FM", *TUNED, *data, *run, cold=True)

        results = {"fit": fit(path, *table)}
        for command in ("predict", "evaluate", "evaluate --by C3"):
            best = f"{folder}/run/version_0/checkpoints/best.ckpt"
            output = f"{folder}/{'scores.csv' if command == 'predict' else 'report.html'}"
            options = f"--ckpt_path={best}", f"--input={path}", f"--output={output}"
            results[command] = ours("watched", *command.split(), *options)
        rows = pyarrow.csv.open_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter="\t"))
        sizes = dict.fromkeys(("max_rows_per_file", "min_rows_per_group"), 10**5)
        pyarrow.dataset.write_dataset(
            rows, f"{folder}/parts", format="parquet", max_rows_per_group=10**5, **sizes
        )
        results["fit, a Parquet folder"] = fit(f"{folder}/parts", *table)
        with Path(folder, "rows.svm").open("wb") as file:
            for name in ("train.svm", "val.svm") * millions:
                file.write((libsvm_files() / name).read_bytes())
        return results | {"fit, a libsvm file": fit(file.name, "--data=LibSVM")}


def start_up():
    def seconds(*words):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *words], env=environment(), capture_output=True, cwd=HERE.parent
        )
        return time.perf_counter() - start

    header("Command", "Seconds", "Times `import lightning`")
    config = f"fit --config configs/fm_context.yaml --trainer.default_root_dir {WORK}/runs"
    for name, command in {
        "--help": "--help",
        "fit --help": "fit --help",
        "A mistyped option": f"{config} --model.rnak 8",
        "fm_context.yaml with `--final false`": f"{config} --final false",
        "The whole of fm_context.yaml": config,
    }.items():
        seconds("train.py", *command.split())
        pairs = [
            (seconds("train.py", *command.split()), seconds("-c", "import lightning"))
            for _ in range(REPEATS)
        ]
        row(name, f"{median(a for a, _ in pairs):.2f}", spread([a / b for a, b in pairs]))


def host():
    header("The host's share", "Measured")
    speeds = [each / 1e6 for each in ours("empty_loop", WORK)]
    row(
        "The loop with a step that does nothing, millions of rows a second",
        spread(speeds, "{:.1f}"),
    )
    ratios = [long / short for short, long in ours("lists", WORK)]
    row("A fit with some long lists, over one with only short lists", spread(ratios))
    ours("as_parquet", LOG, WORK)
    runs = [
        {
            name: ours("encode_table", WORK / name, cold=True)["seconds"]
            for name in ("parts-10", "one.parquet", "parts-100")
        }
        for _ in range(REPEATS)
    ]
    for count in (10, 100):
        ratios = [run[f"parts-{count}"] / run["one.parquet"] for run in runs]
        row(f"Preparing a Parquet folder of {count} parts, over one file", spread(ratios))
    row("The share of a fit on 900 fields that curves and plots take", f"{ours('wide', WORK):.2f}")


def shapes():
    header("Shape", "FM, rows a second")
    for shape, speed in ours("shapes", WORK).items():
        row(shape, f"{speed:,.0f}")


def draw_chart():
    from matplotlib.figure import Figure

    figure = Figure((8, 0.55 * len(RATIOS) + 0.8), layout="constrained")
    axes = figure.add_subplot(xlabel="times as fast (median, lowest and highest)")
    middles = [median(each) for each in RATIOS.values()]
    ranges = [[abs(end(each) - median(each)) for each in RATIOS.values()] for end in (min, max)]
    axes.bar_label(axes.barh(list(RATIOS), middles, xerr=ranges), fmt="%.1f×", padding=4)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="grey", linestyle="--")
    axes.margins(x=0.2)
    axes.invert_yaxis()
    figure.savefig(WORK / "speed.png", dpi=110)


if __name__ == "__main__":
    compared = [fm, whole_command, deepfm, gpu, files, libsvm, bayesian, serving]
    sections = [*compared, choosing, start_up, host, shapes, scale]
    chosen = [each for each in sections if each.__name__ in sys.argv or len(sys.argv) == 1]
    WORK.mkdir(exist_ok=True)
    if not LOG.exists():
        write_click_log(LOG, 10**6)
    if {fm, whole_command, deepfm, gpu} & set(chosen):
        ours("hand_over", LOG, WORK)
    if set(chosen) & set(compared):
        header("Work", "Peer", "Ours", "Theirs", "Times as fast", "Test AUROC: ours, theirs")
    for section in chosen:
        section()
    if RATIOS:
        draw_chart()
