import pytest

from tests.browsers import PROGRAMS, Browsers


@pytest.fixture(scope="session")
def browsers():
    with Browsers() as browsers:
        yield browsers


@pytest.fixture(params=PROGRAMS)
def open_page(browsers, request):
    """Opens an address in each browser. Afterwards the console must be clean, with nothing fetched."""
    pages, complaints = [], []

    def open_page(url, **options):
        page = browsers.new_page(request.param, **options)
        pages.append(page)
        own = url.partition("#")[0], "data:"
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: complaints.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda request: request.url.startswith(own) or complaints.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []
