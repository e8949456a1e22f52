"""Whether reports take time in proportion to their rows: `python benchmarks/report_scaling.py`.

Prints, for each form, the time for 10,000 rows over the time for 1,000. Linear is 10, and quadratic 100.
Then, with Chromium on the PATH, how long a page of 2,000 tests takes to write, load, sort and filter.
"""

import re
import sys
import tempfile
import time
import timeit
from pathlib import Path

from pytest_energybench.reports.files import write_report
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.record import Device, MeterInfo, Record, Subject, Trace
from pytest_energybench.results.runs import Run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from headless import CHROMIUM, dump_dom

PAGE_TESTS, TRACE_POINTS = 2_000, 120
# Reading a height makes the browser lay the page out, which is most of each step's time.
TIMING_SCRIPT = """<script>
  const seconds = (step, since = performance.now()) => {
    step(), document.body.offsetHeight;
    return ((performance.now() - since) / 1000).toFixed(2);
  };
  const energy = [...table.tHead.rows[0].cells].find((cell) => cell.textContent === "Energy");
  const load = seconds(() => {}, 0), sort = seconds(() => energy.click());
  const search = seconds(() => (filter.value = "n12", applyFilter()));
  document.title = `loads in ${load} s, sorts in ${sort} s and filters in ${search} s`;
</script>"""


def run_of(rows: int, trace: Trace | None = None) -> Run:
    meter = MeterInfo(kind="nvml", source="counter", estimated=False, devices=[Device(name="GPU", uuid="GPU-0")])
    units = {"energy": "J", "power": "W", "time": "s"}
    records = {}
    for row in range(rows):
        size, implementation = 1 + row // 2, ("reference", "fused")[row % 2]
        metrics = {
            name: Metric(value=size, low=size * 0.99, high=size * 1.01, unit=unit) for name, unit in units.items()
        }
        subject = Subject(
            kind="kernel", workload="k", entry=f"n{size}", implementation=implementation, axes={"n": size}
        )
        records[f"k.json::{implementation}[n{size}]"] = Record(
            metrics=metrics, meter=meter, subject=subject, trace=trace
        )
    return Run("scaling", records)


def cpu_seconds(path: Path, run: Run) -> float:
    return min(timeit.repeat(lambda: write_report(path, [run]), timer=time.process_time, number=1, repeat=3))


def time_the_page(path: Path) -> None:
    times_s = [point / 50 for point in range(TRACE_POINTS)]
    trace = Trace(time_s=times_s, power_w=[300.5 + point % 7 for point in range(TRACE_POINTS)], span_s=(0.5, 1.9))
    write_s = cpu_seconds(path, run_of(PAGE_TESTS, trace))
    with path.open("a") as file:
        file.write(TIMING_SCRIPT)
    (done := dump_dom(path)).check_returncode()
    timings = re.findall("<title>(loads.*?)</title>", done.stdout)[0]
    print(f"{PAGE_TESTS:,} tests: {path.stat().st_size / 1e6:.0f} MB, written in {write_s:.2f} s; it {timings}")


if __name__ == "__main__":
    small, large = run_of(1_000), run_of(10_000)
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("txt", "md", "csv", "json", "bmf.json", "html"):
            path = Path(folder, f"report.{suffix}")
            small_s, large_s = cpu_seconds(path, small), cpu_seconds(path, large)
            print(f".{suffix:<9} {large_s / small_s:4.1f}x  ({large_s:.2f} s for 10,000 rows)")
        if CHROMIUM:
            time_the_page(Path(folder, "page.html"))
