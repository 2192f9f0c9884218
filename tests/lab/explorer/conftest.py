import pytest

from posenc.lab import explorer
from tests.chromium import chromium, new_page


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    path = tmp_path_factory.mktemp("explorer") / "page.html"
    explorer.write(path)
    return path.as_uri()


@pytest.fixture
def visit(browser, address):
    """Opens the page with the network off. Afterwards the console must be clean, with nothing fetched."""
    pages, complaints = [], []

    def open_page(fragment="", *, url=address, **options):
        page = new_page(browser, **options)
        pages.append(page)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: complaints.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda request: request.url.startswith((url, "data:")) or complaints.append(request.url))
        page.goto(f"{url}#{fragment}")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []
