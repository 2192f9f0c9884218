"""The Chromium and Firefox on PATH, or those that POSENC_CHROMIUM and POSENC_FIREFOX name, with the network off."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

PROGRAMS = {"chromium": "chromium", "firefox": "firefox-esr"}
_FONTS = """<fontconfig>
  <dir>{fonts}</dir>
  <cachedir>{cache}</cachedir>
  <alias><family>serif</family><prefer><family>Liberation Serif</family></prefer></alias>
  <alias><family>monospace</family><prefer><family>Liberation Mono</family></prefer></alias>
  <match><edit name="family" mode="append_last"><string>Liberation Sans</string></edit></match>
</fontconfig>"""


class Browsers(ExitStack):
    """Starts each browser when it is first needed. They have only the Liberation fonts, so no maths font."""

    def __init__(self):
        from playwright.sync_api import sync_playwright

        super().__init__()
        self.playwright = self.enter_context(sync_playwright())
        self.running = {}
        self.fonts = _plain_fonts(Path(self.enter_context(tempfile.TemporaryDirectory())))

    def new_page(self, name="chromium", *, theme="light", width=1100, height=900, **options):
        key = name, theme if name == "firefox" else None  # Firefox takes its theme only as it starts
        if key not in self.running:
            self.running[key] = self.enter_context(self._launch(name, theme))
        viewport = {"width": width, "height": height}
        return self.running[key].new_page(offline=True, viewport=viewport, color_scheme=theme, **options)

    def _launch(self, name, theme):
        variable = f"POSENC_{name.upper()}"
        path = shutil.which(os.environ.get(variable, PROGRAMS[name]))
        assert path, f"install {PROGRAMS[name]}, or set {variable} to its path"
        options = {"executable_path": path, "env": {**os.environ, "FONTCONFIG_FILE": str(self.fonts)}}
        if name == "chromium":
            return self.playwright.chromium.launch(**options)
        preferences = {"layout.css.prefers-color-scheme.content-override": int(theme == "light")}
        return self.playwright.firefox.launch(channel="moz-firefox", firefox_user_prefs=preferences, **options)


def _plain_fonts(folder):
    listed = subprocess.check_output(["fc-list", "--format", "%{file}\n", "Liberation Sans"], text=True).splitlines()
    assert listed, "install the Liberation fonts"
    (path := folder / "fonts.conf").write_text(_FONTS.format(fonts=Path(listed[0]).parent, cache=folder))
    return path
