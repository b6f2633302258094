"""What to do with a saved pytest-benchmark run.

python benchmarks/results.py show RUN.json      print its table
python benchmarks/results.py check RUN.json     fail if a ratio stays well below benchmarks/ratios.json
python benchmarks/results.py publish RUN.json   rewrite that file and the docs' tables
python benchmarks/results.py models FOLDER      rewrite the table of other packages' models, and the README's chart
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from fuseval.report.tables import as_text

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
BASELINES = {
    "reference": "vs reference",
    "compiled": "vs `torch.compile`",
    "onnxruntime": "vs ONNX Runtime",
    "openvino": "vs OpenVINO",
    "default": "vs default",
    "read": "in reads of the input",
}
LEAST = 0.6  # of the recorded ratio; noise takes up to a quarter
RETIMINGS = 2  # a row fails only if it is too slow that many more times, each in a process of its own


def row_name(benchmark):
    """`test_op[rk_stage]` is the row `op rk_stage`."""
    return " ".join(filter(None, re.fullmatch(r"test_(\w+)(?:\[(.*)\])?", benchmark["name"]).groups()))


def load(path):
    run = json.loads(Path(path).read_text())
    finished = [b for b in run["benchmarks"] if b["extra_info"]]  # a race that was interrupted has no figures
    return run["machine_info"]["setting"], {row_name(b): b["extra_info"] for b in finished}


def steady_ratio(row):
    """The speed against one read of the inputs, where there is one: a reference that allocates much varies twofold."""
    return next(row["ratios"][side] for side in ("read", "reference", "default") if side in row["ratios"])


def retimed(tests):
    """The rows of these benchmarks, from a new run."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "again.json"
        options = "-q", "--benchmark-quiet", "--benchmark-json", path
        subprocess.run([sys.executable, "-m", "pytest", *options, *tests], cwd=HERE.parent, check=True)
        return load(path)[1]


def check(path):
    recorded = json.loads((HERE / "ratios.json").read_text())
    tests = {row_name(b): b["fullname"] for b in json.loads(Path(path).read_text())["benchmarks"]}
    best = {name: steady_ratio(row) for name, row in load(path)[1].items() if name in recorded}

    def dropped():
        return [name for name, ratio in best.items() if ratio < LEAST * recorded[name]]

    for _ in range(RETIMINGS):
        if not dropped():
            break
        print(f"Timing again: {', '.join(dropped())}", flush=True)
        for name, row in retimed([tests[name] for name in dropped()]).items():
            best[name] = max(best[name], steady_ratio(row))
    lines = [(name, recorded[name], ratio, "DROPPED" if name in dropped() else "ok") for name, ratio in best.items()]
    print(as_text([("speed over the baseline", "recorded", "now", ""), *lines]))
    return bool(dropped()) or not best


def duration(seconds):
    return next(
        f"{seconds * factor:.3g} {unit}"
        for unit, factor in (("s", 1), ("ms", 1e3), ("µs", 1e6))
        if seconds * factor >= 1
    )


def table(rows):
    """With a column for each baseline that a row has."""
    sides = [side for side in BASELINES if any(side in row["ratios"] for row in rows.values())]
    lines = [["benchmark", "fuseval", "first call", *map(BASELINES.get, sides)], ["---", *["--:"] * (2 + len(sides))]]
    for name, row in rows.items():
        ratios = {side: 1 / ratio if side == "read" else ratio for side, ratio in row["ratios"].items()}
        cells = [f"{ratios[side]:.{1 + (ratios[side] < 2)}f}×" if side in ratios else "" for side in sides]
        lines.append([name, duration(row["seconds"]), duration(row["first_call"]), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rewrite_table(name, setting, rows):
    """The one between `<!-- name -->` and `<!-- end -->` in the docs."""
    text = f"Measured on {setting}.\n\n{table(rows)}\n"
    pattern = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
    PAGE.write_text(re.sub(pattern, lambda match: match[1] + text + match[2], PAGE.read_text()))


def publish(path):
    setting, rows = load(path)
    ratios = {name: float(f"{steady_ratio(row):.3g}") for name, row in rows.items()}
    (HERE / "ratios.json").write_text(json.dumps(ratios, indent=2) + "\n")
    calls = {name: row for name, row in rows.items() if name.startswith(("call", "opt_in", "own_sampler"))}
    rewrite_table("calls", setting, calls)
    rewrite_table("scoring", setting, {name: row for name, row in rows.items() if name not in calls})


def publish_models(folder):
    runs = list(map(load, sorted(Path(folder).glob("*.json"))))
    rows = {name: row for _, some in runs for name, row in some.items()}
    machine = runs[0][0].partition(", torch")[0]
    rewrite_table("models", machine, rows)
    chart({name.partition(" ")[2]: row["ratios"] for name, row in rows.items()}, machine)
    for kind in ("flow", "potential"):
        ratios = [row["ratios"]["reference"] for name, row in rows.items() if name.startswith(kind)]
        print(
            f"{kind}s: {min(ratios):.2f} to {max(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}"
        )


def chart(calls, setting):
    from matplotlib.figure import Figure

    figure = Figure((7, 1 + 0.3 * len(calls)), layout="constrained")
    axis = figure.subplots()
    for offset, side, text in ((-0.2, "reference", "a plain loop"), (0.2, "compiled", "that loop with torch.compile")):
        shown = {position + offset: ratios[side] for position, ratios in enumerate(calls.values()) if side in ratios}
        bars = axis.barh(list(shown), list(shown.values()), 0.4, label=f"over {text}")
        axis.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axis.axvline(1, color="0.3", linewidth=0.7)
    axis.set_yticks(range(len(calls)), list(calls))
    axis.set(xlabel="speed-up of a validation call", title=setting, ylim=(len(calls) - 0.5, -0.7))
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(HERE.parent / "docs" / "speed.png", dpi=90)


if __name__ == "__main__":
    commands = {
        "show": lambda path: print(table(load(path)[1])),
        "check": check,
        "publish": publish,
        "models": publish_models,
    }
    sys.exit(commands[sys.argv[1]](sys.argv[2]))
