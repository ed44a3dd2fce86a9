"""100,000 short rows through the tests' tiny model, and their report in headless Chromium.

python -m experiments.benchmarks.large_file
"""

import tempfile
from pathlib import Path

import flowjax
from experiments.benchmarks.processes import run_module
from experiments.benchmarks.timing import timed
from tests.support.browser import chromium
from tests.support.checkpoints import save_tiny_model
from tests.support.rows import QUICK, planted_rows
from tests.support.tokenizer import save_tokenizer


def seconds_to_open(report: Path) -> float:
    with chromium() as browser:
        page = browser.new_page(offline=True)
        return timed(lambda: (page.goto(report.as_uri()), page.wait_for_selector("article canvas")))


def measure(scratch: Path) -> None:
    model = save_tokenizer(save_tiny_model("text", scratch / "model"))
    flowjax.train(planted_rows(80), model=model, config=QUICK, out=scratch / "detector")
    rows, audited, report = (scratch / name for name in ("rows", "audited", "report.html"))
    for count in (10_000, 100_000):
        flowjax.write_rows(planted_rows(count), rows)
        words = "audit", rows, "--detector", scratch / "detector", "--out", audited
        print(f"audit of {count} rows: {run_module(scratch, 'flowjax', *words)}", flush=True)
    print(f"report: {run_module(scratch, 'flowjax', 'report', audited, '--out', report)}")
    print(f"{report.stat().st_size / 1e6:.0f} MB, which opens in {seconds_to_open(report):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))
