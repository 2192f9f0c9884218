"""The Chromium on PATH, or the one that POSENC_CHROMIUM names, with its network off."""

import os
import shutil
from contextlib import contextmanager


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which(os.environ.get("POSENC_CHROMIUM", "chromium"))
    assert path, "install Chromium, or set POSENC_CHROMIUM to its path"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


def new_page(browser, width=1100, height=900, **options):
    return browser.new_page(offline=True, viewport={"width": width, "height": height}, **options)
