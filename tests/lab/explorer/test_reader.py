"""The page as a reader meets it."""

from urllib.parse import quote

import pytest

from posenc.lab import explorer
from tests.lab.pages import PHONE, cut_off, needs_touch, settled, until

pytestmark = pytest.mark.browser
MARKUP = '</script><img/src=x/onerror=alert(1)> {{7*7}} "a&amp;b" <!-- 獅子 שלום 👩‍👩‍👧'
PICTURES = "[...document.querySelectorAll('canvas')].map(canvas => canvas.toDataURL())"
#: Everything that is drawn or said in the section of an element.
LOOK = """element => {
    const section = element.closest("section").cloneNode(true);
    for (const label of section.querySelectorAll("label")) label.remove();
    return [section.innerHTML, ...[...element.closest("section").querySelectorAll("canvas")].map(c => c.toDataURL())];
}"""


def words(page):
    return settled(page).locator("#words button").all_text_contents()


def test_every_slider_changes_its_section_by_keyboard_at_both_ends(visit):
    page = visit()
    sliders = page.locator("input[type=range]").all()
    assert len(sliders) == 17
    for slider in sliders:
        looks = []
        for key in ("Home", "End"):
            slider.press(key)
            settled(page)
            looks.append(slider.evaluate(LOOK))
            assert "NaN" not in looks[-1][0]
            assert "undefined" not in looks[-1][0]
        assert looks[0] != looks[1], slider.get_attribute("name")


def test_words_swap_by_keyboard_and_keep_the_focus(visit):
    page = visit()
    page.locator("#words button").nth(1).press("Enter")
    for key in ("Tab", "Tab", "Tab", "Space"):
        page.keyboard.press(key)
    assert words(page) == ["the", "tiger", "kills", "a", "lion"]
    assert page.evaluate("document.activeElement.textContent") == "lion"
    page.click("#shuffle")
    assert sorted(words(page)) == sorted(explorer.SENTENCE.split())


def test_swapping_equal_words_moves_nothing(visit):
    page = visit("sentence=dog+bites+dog&order=2,1,0&causal=true")
    assert set(page.locator(".vectors td:last-child").all_text_contents()) == {"0.000"}


def test_the_first_swap_in_a_new_sentence_gives_the_lesson(visit):
    page = visit("sentence=a+b+c&order=2,1,0")
    page.fill("[name=sentence]", "dog bites man")
    for word in ("dog", "man"):
        page.get_by_role("button", name=word, exact=True).click()
    assert words(page) == ["man", "bites", "dog"]
    assert (page.locator("#without-positions .moved").count(), page.locator("#with-positions .moved").count()) == (0, 3)


def test_the_numbers_of_the_context_vectors_open_by_keyboard(visit):
    page = visit(**PHONE)
    for summary in page.locator("#problem summary").all():
        summary.press("Enter")
    assert page.locator("#problem details td:visible").count() == 2 * 5 * 8 * 2
    assert cut_off(page) == []


def test_a_tap_opens_the_numbers_and_chooses_a_cell(visit):
    page = needs_touch(visit("dim=10&length=10", has_touch=True, **PHONE))
    page.locator("#problem summary").first.tap()
    assert page.locator("#without-numbers td:visible").count() == 5 * 8 * 2
    page.tap("#table-chart", position={"x": 60, "y": 15})
    assert settled(page).inner_text("#table-chart-reading").startswith("At position 0, channel 0: ")


def test_an_edit_drops_a_picked_word(visit):
    page = visit()
    page.locator("#words button").first.click()
    page.fill("[name=sentence]", "האריה הורג את הנמר")
    assert words(page)[0] == "האריה"
    assert page.locator("#words [aria-pressed=true]").count() == 0
    first, second = (button.bounding_box()["x"] for button in page.locator("#words button").all()[:2])
    assert first > second


def test_another_model_runs_with_its_own_scheme_and_labels_its_answers(visit):
    page = visit("swap=none")
    page.get_by_text("RoPE", exact=True).first.click()
    assert "30 of 30" in settled(page).inner_text("#answers-readout")
    assert page.get_by_role("img", name="2: l, answered a, right", exact=True).count() == 1


def test_a_cell_is_chosen_by_a_click_or_arrows_and_stays_chosen(visit):
    page = visit("dim=10&length=10&at=sinusoid")
    chosen = page.locator("#cell-formula :is([data-slot=position], [data-slot=channel])")
    box = settled(page).locator("#table-chart canvas").bounding_box()

    def at(row, column):
        return box["x"] + (column + 0.5) / 10 * box["width"], box["y"] + (row + 0.5) / 10 * box["height"]

    page.mouse.click(*at(3, 7))
    page.mouse.move(*at(9, 0), steps=4)
    assert chosen.all_text_contents()[:2] == ["3", "7"]
    for key in ("ArrowDown", "ArrowLeft", "Shift+ArrowLeft"):
        page.press("#table-chart", key)
    assert chosen.all_text_contents()[:2] == ["4", "0"]


def test_every_picture_of_cells_says_what_is_under_its_cursor(visit):
    page = visit()
    assert page.locator(".chart:has(canvas):not([tabindex])").count() == 0
    for chart in page.locator(".chart[tabindex]").all():
        readings = set()
        for key in ("ArrowLeft", "ArrowRight"):
            chart.press(key)
            readings.add(settled(page).inner_text(f"#{chart.get_attribute('id')}-reading"))
        assert len(readings) == 2


def test_a_colour_key_says_when_it_clips_and_one_place_is_singular(visit):
    page = visit("alibiHead=0&placesBack=1")
    assert "−8 or less" in page.inner_text("#alibi-chart .legend")
    assert "A key 1 place back" in page.inner_text("#t5-readout")
    page.press("[name=alibiHead]", "End")
    assert "or less" not in settled(page).inner_text("#alibi-chart .legend")


def test_each_line_of_the_accuracy_chart_has_its_name_beside_it(visit):
    page = visit(**PHONE)
    names = page.locator("#accuracy-chart text.end").all()
    assert [name.text_content() for name in names] == page.locator("[name=model] + span").all_text_contents()
    middles = "lines => lines.map(line => line.getBBox().y + line.getBBox().height / 2)"
    heights = [float(name.get_attribute("y")) for name in names]
    lanes = page.eval_on_selector_all("#accuracy-chart polyline.wedge", middles)
    assert [min(heights, key=lambda y: abs(y - 4 - lane)) for lane in lanes] == heights


def test_the_address_brings_a_view_back(visit):
    page = visit()
    page.fill("[name=sentence]", MARKUP)
    page.check("[name=causal]")
    page.select_option("[name=theme]", "dark")
    page.get_by_text("RoPE", exact=True).first.click()
    page.press("[name=reach]", "End")
    page.press("[name=base]", "Home")
    page.press("[name=reach]", "ArrowLeft")
    page.wait_for_url("**base=2&**reach=127**")
    again = visit(page.url.partition("#")[2])
    assert again.inner_text("main") == settled(page).inner_text("main")
    assert again.evaluate(PICTURES) == page.evaluate(PICTURES)
    assert abs(again.locator("#trained").bounding_box()["y"]) < 2


def test_a_link_in_the_contents_keeps_the_settings(visit):
    page = visit("dim=8")
    page.get_by_role("link", name="Rounding, and images").click()
    page.wait_for_url("**#dim=8&at=limits")
    assert page.input_value("[name=dim]") == "8"


def test_back_and_forward_keep_the_settings_but_a_pasted_address_replaces_them(visit):
    page = visit()
    page.get_by_role("link", name="The sinusoid").click()
    page.press("[name=dim]", "End")
    page.wait_for_url("**dim=256**")
    for step, section in (("back", ""), ("forward", "&at=sinusoid")):
        page.evaluate(f"history.{step}()")
        until(page, f"location.hash === '#dim=256{section}'")
        assert page.input_value("[name=dim]") == "256"
    page.evaluate("location.hash = 'length=8'")
    until(page, "document.forms[0].dim.value === '64'")
    page.evaluate("history.back()")
    until(page, "document.forms[0].dim.value === '256'")


@pytest.mark.parametrize("size", [{"width": 667, "height": 375}, {"width": 1100, "height": 800}])
def test_the_reader_stays_in_place_when_the_window_changes(visit, size):
    page = visit(**PHONE)
    for word in page.locator("#words button").all()[:2]:
        word.click()
    page.evaluate("document.querySelector('#trained h2').scrollIntoView()")
    for window in (size, PHONE):
        settled(page).set_viewport_size(window)
        assert abs(settled(page).locator("#trained h2").bounding_box()["y"]) < 5


def test_a_reload_and_a_return_keep_the_readers_place(visit):
    page = visit("dim=8&at=sinusoid")
    page.evaluate("scrollTo(0, 9000)")
    settled(page).reload()
    until(page, "Math.round(scrollY) === 9000")
    settled(page).evaluate("location.hash = 'at=attempts'")
    until(page, "scrollY < 3000")
    page.evaluate("history.back()")
    until(page, "document.forms[0].dim.value === '8'")
    assert settled(page).evaluate("Math.round(scrollY)") == 9000


def test_the_controls_never_cover_what_has_the_focus(visit):
    page = visit(**PHONE)
    page.focus("[name=head]")
    page.evaluate("scrollBy(0, document.getElementById('attention-chart').getBoundingClientRect().top - 20)")
    page.keyboard.press("Shift+Tab")
    controls, chart = (settled(page).locator(name).bounding_box() for name in ("#trained .controls", ":focus"))
    assert chart["y"] == pytest.approx(controls["y"] + controls["height"], abs=1)


def test_choosing_a_bug_switches_it_on(visit):
    page = visit("at=bugs")
    assert "30 of 30" in page.inner_text("#bug-readout")
    page.get_by_text("restart in the cache", exact=True).click()
    assert "14 of 30" in settled(page).inner_text("#bug-readout")


def test_what_an_address_cannot_have_is_said(visit):
    assert not visit("base=1e3&dim=8&at=sinusoid").is_visible("#notice")
    page = visit("base=500&dim=5&colour=<b>red&at=sinusoid")
    said = page.inner_text("#notice")
    assert all(part in said for part in ("base=500, so it shows 100.", "dim=5, so it shows 6.", "no setting “colour”"))
    page.get_by_role("button", name="Dismiss").click()
    assert not page.is_visible("#notice")


def test_a_damaged_address_gives_a_working_page(visit):
    page = visit("dim=1e9&base=x&model=gpt&swap=constructor&head=99&order=9,9&picked=77&cell=-4,z&theme=%&at=nowhere")
    assert words(page) == explorer.SENTENCE.split()
    assert "30 of 30" in page.inner_text("#answers-readout")
    assert "NaN" not in page.inner_html("main")


def test_markup_and_any_script_show_as_typed(visit, tmp_path):
    explorer.write(tmp_path / "given.html", MARKUP)
    typed = visit()
    typed.fill("[name=sentence]", MARKUP)
    for page in (typed, visit(f"sentence={quote(MARKUP)}"), visit(url=(tmp_path / "given.html").as_uri())):
        assert words(page) == MARKUP.split()
        assert page.locator("#sums bdi").all_text_contents() == MARKUP.split()
        assert page.locator("img").count() == 0
    typed.fill("[name=text]", "<b>獅👩‍👩‍👧")
    assert settled(typed).locator("#answers bdi:first-child").all_text_contents()[:6] == [
        "<",
        "b",
        ">",
        "獅",
        "👩‍👩‍👧",
        "<",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sentence", "  ", "Type a few words"),
        ("sentence", "alone", "One word has no order"),
        ("sentence", "word " * 5000, "5,000 words"),
        ("sentence", "w" * 100_000, "1 word and 100,000 characters"),
        ("text", "", "Type something"),
        ("text", "ab" * 50_000, "your first 128"),
        ("text", "".join(map(chr, range(0x4E00, 0x4F00))), "your first 64"),
    ],
    ids=["empty", "one word", "many words", "a long word", "empty text", "long text", "many kinds"],
)
def test_empty_or_long_input_gets_a_message(visit, name, text, message):
    page = visit(width=360)
    page.fill(f"[name={name}]", text)
    assert message in settled(page).inner_text(f"#{name}-message")
    assert cut_off(page) == []


def test_the_learned_table_ends_and_alibi_goes_on(visit):
    assert "cannot run" in visit("model=learned&reach=33").inner_text("#answers-readout")
    assert "Beyond it: 96 of 96" in visit("model=alibi&reach=128").inner_text("#answers-readout")


def test_the_theme_follows_the_system_until_one_is_chosen(visit):
    light, dark = (visit(theme=scheme) for scheme in ("light", "dark"))
    assert light.evaluate(PICTURES) != dark.evaluate(PICTURES)
    dark.select_option("[name=theme]", "light")
    assert light.evaluate(PICTURES) == settled(dark).evaluate(PICTURES)


def test_charts_follow_a_window_that_shrinks_to_a_phone(visit):
    page = visit()
    for width in (1, 320):
        page.set_viewport_size({"width": width, "height": 700})
        settled(page)
    assert cut_off(page) == []
