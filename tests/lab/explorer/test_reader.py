"""The page as a reader meets it."""

from urllib.parse import quote

import pytest

from posenc.lab import explorer

pytestmark = pytest.mark.browser
MARKUP = '</script><img/src=x/onerror=alert(1)> {{7*7}} "a&amp;b" <!-- 獅子 שלום 👩‍👩‍👧'
PICTURES = "[...document.querySelectorAll('canvas')].map(canvas => canvas.toDataURL())"
#: Everything that is drawn or said in the section of an element.
LOOK = """element => {
    const section = element.closest("section").cloneNode(true);
    for (const label of section.querySelectorAll("label")) label.remove();
    return [section.innerHTML, ...[...element.closest("section").querySelectorAll("canvas")].map(c => c.toDataURL())];
}"""


def settled(page):
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    page.wait_for_selector("main[aria-busy=false]", state="attached")
    return page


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
    page.click("#restore")
    page.locator("#words button").nth(1).press("Enter")
    for key in ("Tab", "Tab", "Tab", "Space"):
        page.keyboard.press(key)
    assert words(page) == ["the", "tiger", "kills", "a", "lion"]
    assert page.evaluate("document.activeElement.textContent") == "lion"
    page.click("#shuffle")
    assert sorted(words(page)) == sorted(explorer.SENTENCE.split())


def test_swapping_equal_words_moves_nothing(visit):
    page = visit("sentence=dog+bites+dog&causal=true")
    assert set(page.locator(".vectors td:last-child").all_text_contents()) == {"0.000"}


def test_an_edit_keeps_the_typed_order_and_drops_a_picked_word(visit):
    page = visit()
    page.click("#restore")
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


def test_a_cell_is_chosen_by_pointer_or_by_arrows(visit):
    page = visit("dim=10&length=10")
    chosen = page.locator("#cell-formula :is([data-slot=position], [data-slot=channel])")
    canvas = page.locator("#table-chart canvas")
    canvas.scroll_into_view_if_needed()
    settled(page)
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + 0.75 * box["width"], box["y"] + 0.35 * box["height"])
    assert chosen.all_text_contents()[:2] == ["3", "7"]
    for key in ("ArrowDown", "ArrowLeft", "Shift+ArrowLeft"):
        page.press("#table-chart", key)
    assert chosen.all_text_contents()[:2] == ["4", "0"]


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


def test_a_damaged_address_gives_a_working_page(visit):
    page = visit("dim=1e9&base=x&model=gpt&swap=constructor&head=99&order=9,9&picked=77&cell=-4,z&theme=%&at=nowhere")
    assert words(page) == explorer.SENTENCE.split()[::-1]
    assert "30 of 30" in page.inner_text("#answers-readout")
    assert "NaN" not in page.inner_html("main")


def test_markup_and_any_script_show_as_typed(visit, tmp_path):
    explorer.write(tmp_path / "given.html", MARKUP)
    typed = visit()
    typed.fill("[name=sentence]", MARKUP)
    for page in (typed, visit(f"sentence={quote(MARKUP)}"), visit(url=(tmp_path / "given.html").as_uri())):
        assert words(page) == MARKUP.split()[::-1]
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
        ("sentence", "w" * 100_000, "100,000 characters"),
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
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_learned_table_ends_and_alibi_goes_on(visit):
    assert "cannot run" in visit("model=learned&reach=33").inner_text("#answers-readout")
    assert "Beyond it: 96 of 96" in visit("model=alibi&reach=128").inner_text("#answers-readout")


def test_the_theme_follows_the_system_until_one_is_chosen(visit):
    light, dark = (visit(color_scheme=scheme) for scheme in ("light", "dark"))
    assert light.evaluate(PICTURES) != dark.evaluate(PICTURES)
    dark.select_option("[name=theme]", "light")
    assert light.evaluate(PICTURES) == settled(dark).evaluate(PICTURES)


def test_charts_follow_a_window_that_shrinks_to_a_phone(visit):
    page = visit()
    for width in (1, 320):
        page.set_viewport_size({"width": width, "height": 700})
        settled(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
