"""A MkDocs hook that puts the page of `posenc explore` on the site."""

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from posenc.lab import explorer


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "explorer.html", content=explorer.render()))
    return files
