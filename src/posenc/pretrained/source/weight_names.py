"""Recognising weights that were saved from inside a wrapper, under names that transformers passes over."""

import re
from collections.abc import Collection, Iterable

#: What a wrapper puts into the names of the weights that it holds, and how to get at the model inside.
_WRAPPERS = {
    "_orig_mod": ("torch.compile", "save the uncompiled model"),
    "module": ("DataParallel or DistributedDataParallel", "save the model inside the wrapper"),
    "_fsdp_wrapped_module": ("FSDP", "save its full state dict"),
    "_checkpoint_wrapped_module": ("activation checkpointing", "save the model without the wrapper"),
    "base_layer": ("peft", "merge the adapter with merge_and_unload, and save the result"),
}
# Further in, "module" may be a model's own name for a child, as in LeViT.
_WRAPPED = re.compile(rf"(?:^|\.(?!module\.))({'|'.join(_WRAPPERS)})\.")


def refuse_wrapped(names: Iterable[str], owner: str) -> None:
    for name in names:
        if found := _WRAPPED.search(name):
            wrapper, fix = _WRAPPERS[found[1]]
            raise ValueError(
                f"{owner} has weights with '{found[1]}.' in their names, such as {name}, and transformers would "
                f"leave them unloaded; that comes from {wrapper}, so {fix}"
            )


def names_ending(names: Iterable[str], ending: str, within: Collection[str] = ()) -> list[str]:
    """Those that end with these whole words, and have each word of `within`.

    A `*` stands for any one word. At the start it names a tensor of which each layer may hold a copy: one is enough.
    """
    pattern = re.compile(r"(^|\.)" + re.escape(ending).replace(r"\*", r"[^.]+") + "$")
    last = ending.rpartition(".")[2]  # a model may have 100,000 tensors
    found = [name for name in names if name.endswith(last) and pattern.search(name)]
    found = [name for name in found if set(within) <= set(name.split("."))]
    return found[:1] if ending.startswith("*") else found
