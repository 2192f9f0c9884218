"""What the tests of both pages ask of a browser."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

PHONE = {"width": 375, "height": 667}
DESKTOP = {"width": 1100, "height": 800}
every_screen = pytest.mark.parametrize(
    "screen",
    [
        pytest.param(size | {"theme": theme}, id=f"{size['width']}-{theme}")
        for size in (PHONE, DESKTOP)
        for theme in ("light", "dark")
    ],
)
_CUT_OFF = """() => {
    const faults = [];
    const name = (element) => element.outerHTML.slice(0, 120);
    for (const element of document.querySelectorAll("body *:not(option, svg *), svg text")) {
        const box = element.getBoundingClientRect();
        if (!element.checkVisibility() || !box.width) continue;
        const frame = (element.parentElement.closest("figure") ?? document.documentElement).getBoundingClientRect();
        if (box.left < frame.left - 1 || box.right > frame.right + 1) faults.push(`outside: ${name(element)}`);
        const isField = element.matches("input, select");
        if (!isField && element.clientWidth && element.scrollWidth > element.clientWidth + 1) {
            const isClipped = getComputedStyle(element).overflowX !== "visible";
            if (isClipped || element.matches("td, th, pre, p")) faults.push(`overflows: ${name(element)}`);
        }
    }
    for (const chart of document.querySelectorAll(".chart, .axes")) {
        const labels = [...chart.querySelectorAll("text, .tick span")].filter((label) => label.checkVisibility());
        const boxes = labels.map((label) => label.getBoundingClientRect());
        boxes.forEach((a, i) => boxes.slice(0, i).forEach((b, j) => {
            const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
            const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
            if (across > 2 && down > 2) faults.push(`${labels[i].textContent} on ${labels[j].textContent}`);
        }));
    }
    const { scrollWidth, clientWidth } = document.documentElement;
    return scrollWidth > clientWidth ? [...faults, "the page scrolls sideways"] : faults;
}"""


def cut_off(page):
    """Whatever lies outside its figure or the screen, is clipped, or is a chart's label that lies on another."""
    return page.evaluate(_CUT_OFF)


def greys(locator):
    """A screenshot without its colour, from 0 for black to 255."""
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("L"), dtype=float)


def needs_touch(page):
    if page.context.browser.browser_type.name == "firefox":
        pytest.skip("Playwright cannot tap in Firefox")
    return page


def settled(page):
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    page.wait_for_selector("main[aria-busy=false]", state="attached")
    return page


def until(page, condition):
    """Playwright's own wait needs `eval`, which the page forbids."""
    for _ in range(200):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"it never held that {condition}")


def call(page, module, function, *arguments):
    script = "async ([module, name, args]) => (await import(`explorer/${module}.js`))[name](...args)"
    return page.evaluate(script, [module, function, list(arguments)])


def number(text):
    return float(text.replace("−", "-").replace(",", ""))


def agree(found, expected, tolerance=1e-5):
    found, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
