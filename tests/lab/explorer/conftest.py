import pytest

from posenc.lab import explorer


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    path = tmp_path_factory.mktemp("explorer") / "page.html"
    explorer.write(path)
    return path.as_uri()


@pytest.fixture
def visit(open_page, address):
    return lambda fragment="", *, url=address, **options: open_page(f"{url}#{fragment}", **options)
