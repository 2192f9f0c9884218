"""The page on a phone and on a desktop, light and dark, with no maths font."""

import numpy as np
import pytest

from tests.lab.pages import PHONE, cut_off, every_screen, greys, settled, until

pytestmark = pytest.mark.browser
#: Every number and picture at its widest.
WIDEST = (
    "index=100000&words=60&dim=256&base=1000000&length=256&cell=255,255&width=8&position=200&offset=100&shift=500"
    "&placesBack=160&reach=128&start=65536&order=4,3,2,1,0&broken=true&bug=layout"
)
#: Use each control, and scroll to each result in its figure that changed. Returns the pairs that do not fit the screen.
APART = """async () => {
    const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const look = (block) => block.outerHTML + block.querySelector("canvas")?.toDataURL();
    const faults = [];
    const controls = document.querySelectorAll("figure :is(input:not([hidden], :checked), select), #reverse");
    for (const control of controls) {
        const figure = control.closest("figure");
        const label = control.closest("label") ?? control;
        label.scrollIntoView({ block: "center" });
        await frame();
        await frame();
        const blocks = () => [...figure.querySelectorAll(".panel, .readout, .listing, #sums > :nth-child(2)")];
        const before = blocks().map(look);
        if (control.type === "range") control.value = control.value === control.max ? control.min : control.max;
        else if (control.type === "text") control.value = `so ${control.value.split(" ").slice(1).join(" ")}`;
        else if (control.options) control.selectedIndex += 1;
        else control.click();
        if (control.name) control.dispatchEvent(new Event("input", { bubbles: true }));
        const results = blocks().filter((block, index) => block.checkVisibility() && look(block) !== before[index]);
        if (!results.length) faults.push(`${control.name} changes nothing`);
        // A control that scrolls away is held to its nearest result.
        for (const result of control.closest(".controls") ? results : results.slice(0, 1)) {
            const [a, b] = [label, result].map((element) => element.getBoundingClientRect());
            scrollBy(0, (control.closest(".controls") ? b.bottom : Math.max(a.bottom, b.bottom)) - innerHeight);
            const [held, shown] = [control.closest(".controls") ?? label, result].map((e) => e.getBoundingClientRect());
            const overlap = Math.min(held.bottom, shown.bottom) - Math.max(held.top, shown.top);
            const isTogether = Math.min(held.top, shown.top) > -1 && shown.bottom < innerHeight + 1 && overlap < 1;
            if (!isTogether) faults.push(`${control.name} and ${result.outerHTML.slice(0, 100)}`);
        }
    }
    return { faults, count: controls.length };
}"""


@every_screen
def test_nothing_is_cut_off_and_the_roots_are_drawn(visit, screen):
    page = visit(**screen)
    assert cut_off(page) == []
    assert (greys(page.locator("h1")).mean() < 128) == (screen["theme"] == "dark")
    assert page.locator("math").count() == 0
    roots = page.locator(".root").all()
    assert [root.inner_text() for root in roots] == ["d", "d/2"]
    for root in roots:
        picture = greys(root)
        ink = abs(picture - np.median(picture)) > 60
        sign = round(root.locator("svg").bounding_box()["width"])
        assert ink[2:-2, :sign].any(1).all()  # the sign reaches from top to bottom
        assert ink[:3, sign + 1 : -1].any(0).all()  # and the bar covers the rest

    page.evaluate("fragment => location.hash = fragment", WIDEST)
    until(page, "document.forms[0].dim.value === '256'")
    assert cut_off(settled(page)) == []


def test_each_control_is_in_view_with_its_results_on_a_phone(visit):
    assert visit(**PHONE).evaluate(APART) == {"faults": [], "count": 32}


def test_each_picture_fits_a_phone_under_the_controls_with_what_is_said_of_it(visit):
    heights = """panels => panels.map(panel =>
        panel.offsetHeight + (panel.closest("figure").querySelector(".controls")?.offsetHeight ?? 0))"""
    assert max(visit(**PHONE).eval_on_selector_all(".panel, [data-kind]", heights)) <= PHONE["height"]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_colour_scale_runs_one_way_in_lightness(visit, theme):
    page = visit(theme=theme)
    lightness = greys(page.locator("#table-chart .ramp"))[5, 4:-4:8]
    assert (np.diff(lightness) * (1 if theme == "dark" else -1) > 0).all()
