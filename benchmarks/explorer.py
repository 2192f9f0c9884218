"""How long the explorer takes to write, and its controls to answer. Needs Chromium and Firefox."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.timing import duration, print_table
from tests.browsers import PROGRAMS, Browsers

#: Every size at its largest, so that each redraw is the slowest there is.
HEAVIEST = "#dim=256&length=256&width=8&reach=128&broken=true&sentence=" + "+".join(f"word{n}" for n in range(24))
CHANGE = """async (control, turn) => {
    const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    control.scrollIntoView();
    do await frame(); while (document.querySelector("main").ariaBusy === "true");
    await frame();
    const choices = document.getElementsByName(control.name);
    if (control.type === "range") control.value = control.max - (turn % 2 ? 0 : control.step);
    else if (control.type === "text") control.value = control.value.slice(0, -1) + turn;
    else if (control.type === "checkbox") control.checked = !control.checked;
    else if (control.type === "radio") choices[turn % choices.length].checked = true;
    else if (control.options) control.selectedIndex = (control.selectedIndex + 1) % control.length;
    const start = performance.now();
    const key = turn % 2 ? "ArrowLeft" : "ArrowRight";
    if (control.dataset.cursor) control.dispatchEvent(new KeyboardEvent("keydown", { key }));
    else for (const type of ["input", "change"]) control.dispatchEvent(new Event(type, { bubbles: true }));
    await frame();
    return (performance.now() - start) / 1000;
}"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "page.html"
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "posenc", "explore", "--no-open", "-o", path], check=True)
        print(f"{path.stat().st_size / 1e6:.1f} MB in {duration(time.perf_counter() - start)}\n")
        with Browsers() as browsers:
            for browser in PROGRAMS:
                page = browsers.new_page(browser)
                page.goto(path.as_uri() + HEAVIEST)
                _time_controls(browser, page)
                page.close()


def _time_controls(browser: str, page: Any) -> None:
    found = page.locator("form [name]:not([hidden]), [data-cursor]").all()
    controls = {each.get_attribute("name") or each.get_attribute("data-cursor"): each for each in found}
    times = {name: [control.evaluate(CHANGE, turn) for turn in range(10)] for name, control in controls.items()}
    slowest = sorted(times, key=lambda name: -statistics.median(times[name]))[:6]
    rows = [[name, duration(statistics.median(times[name])), duration(max(times[name]))] for name in slowest]
    print_table([f"Slowest of {len(times)} controls in {browser}, until the next frame", "median", "longest"], rows)
    print(f"The longest wait of all is {duration(max(map(max, times.values())))}.\n")
