"""Reduce the published models that the explorer shows: `make explorer-data`."""

import json
from typing import Any

from huggingface_hub import ModelCard, hf_hub_download

from posenc import _files, pretrained
from posenc.lab.explorer import exhibits

#: By their keys in the page, each with its authors.
MODELS = {
    "gpt": ("openai-community/gpt2", "OpenAI"),
    "vit": ("google/vit-base-patch16-224", "Google"),
    "t5": ("google-t5/t5-small", "Google"),
}
#: A model card that names any other is an error: its weights may not be free to ship.
LICENCES = {"mit": "MIT", "apache-2.0": "Apache 2.0"}


def reduced(model: str, authors: str) -> dict[str, Any]:
    found = pretrained.inspect(model)
    card = ModelCard.load(hf_hub_download(model, "README.md"))
    return {"authors": authors, "licence": LICENCES[card.data.license], **exhibits.exhibit(found)}


if __name__ == "__main__":
    every_model = {key: reduced(*source) for key, source in MODELS.items()}
    with _files.atomic(exhibits.PUBLISHED, overwrite=True) as partial:
        partial.write_text(json.dumps(every_model, indent=1) + "\n")
