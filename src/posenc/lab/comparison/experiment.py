"""The comparison, from text to report."""

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import posenc
from posenc._progress import ProgressCallback, silent
from posenc.lab.comparison.corpus import Corpus, open_corpus
from posenc.lab.comparison.folder import Folder
from posenc.lab.comparison.page import render
from posenc.lab.comparison.process_group import ProcessGroup, join_processes
from posenc.lab.comparison.records import VERSION, Comparison, Settings
from posenc.lab.comparison.schemes import Recipe, SchemeSpec, new_model, prepare_schemes
from posenc.lab.comparison.scoring import score
from posenc.lab.comparison.summary import summarize
from posenc.lab.comparison.training import Trainer


def compare(
    sources: str | Path | Sequence[str | Path] = (),
    *,
    output: str | Path,
    schemes: Sequence[str] | Mapping[str, Recipe] = posenc.SCHEMES,
    settings: Settings | None = None,
    encoding: str | None = None,
    report: ProgressCallback = silent,
) -> Comparison:
    """Train one small byte-level language model with each scheme, and score held-out text at 1, 2, 4 and 8 lengths.

    Every scheme gets the same batches, schedule and initial shared weights. The same call resumes a comparison that was
    stopped, and returns one that has finished. Under torchrun, call it in every process.

    Args:
        sources: files, folders or `"-"` for standard input; by default the English text of Python's `help`.
        output: the folder for results.json and report.html. One that holds another comparison is refused.
        schemes: registered names; or a dict from labels to such names, to `Encoding`s (copied for each seed, weights
            and all), or to functions of nothing or of a `ModelSpec` that build one (called for each seed).
            `"rotary+rerope"` and `"rotary+self-extend"` score the trained `"rotary"` under those methods.
        encoding: the character encoding of every file, where that is not UTF-8, UTF-16 or UTF-32.
        report: called as `report(task, done, total)` after each step, on rank 0.

    Examples:
        >>> import tempfile
        >>> schemes = {"alibi": "alibi", "half rotary": lambda: posenc.Rotary(16, rotary_dim=8)}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     found = compare(output=folder, schemes=schemes, settings=Settings(steps=2, length=8, held_out=256))
        >>> [score.scheme for score in found.scores]
        ['alibi', 'half rotary', 'half rotary+yarn']
    """
    sources = [sources] if isinstance(sources, (str, Path)) else list(sources)
    settings = settings or Settings()
    if not isinstance(settings, Settings):
        raise TypeError(f"settings must be a Settings, but got a {type(settings).__name__}; pass Settings(steps=...)")
    group = join_processes(settings.device)
    settings = dataclasses.replace(settings, device=group.device.type)
    if group.size > settings.batch_size:
        raise ValueError(f"{group.size} processes cannot share batch_size={settings.batch_size}; raise it")
    if group.size > 1 and "-" in map(str, sources):
        raise ValueError("several processes cannot each read standard input; name a file")

    gpus = range(torch.cuda.device_count()) if group.size == 1 else [group.device]
    own_random_state = torch.random.fork_rng(gpus if group.device.type == "cuda" else [])
    with Folder(Path(output)) as folder, own_random_state, torch.enable_grad():
        scratch = group.on_rank_zero(partial(folder.check, sources))
        with torch.device("cpu"):
            specs = prepare_schemes(schemes, settings)
        with open_corpus(sources, settings, encoding=encoding, scratch=None if group.rank else scratch) as corpus:
            if group.on_rank_zero(lambda: corpus.text.sha256) != corpus.text.sha256:
                raise ValueError(f"rank {group.rank} read another text than rank 0; give every machine the same files")
            plan = Comparison(VERSION, settings, corpus.text, tuple(c.scheme for c in specs), _environment(group))
            comparison = group.on_rank_zero(partial(folder.claim, plan))
            if not comparison.scores:
                comparison = dataclasses.replace(comparison, environment=plan.environment)
                comparison = _complete(comparison, specs, corpus, folder, group, silent if group.rank else report)
        comparison = summarize(comparison)
        group.on_rank_zero(lambda: folder.finish(comparison, render(comparison)))
    return group.on_rank_zero(lambda: comparison)  # the ranks' timings differ


def _complete(
    comparison: Comparison,
    specs: list[SchemeSpec],
    corpus: Corpus,
    folder: Folder,
    group: ProcessGroup,
    report: ProgressCallback,
) -> Comparison:
    """Train and score the runs that the comparison lacks."""
    settings = comparison.settings
    jobs = [(spec, seed) for seed in range(settings.seeds) for spec in specs if spec.trained_as is None]

    def on_step(job: int, task: str, done: int) -> None:
        report("all schemes", job * settings.steps + done, len(jobs) * settings.steps)
        report(task, done, settings.steps)

    for job, (spec, seed) in enumerate(jobs):
        name = spec.scheme.name
        if any((run.scheme, run.seed) == (name, seed) for run in comparison.runs):
            continue
        model = new_model(spec.make, settings, seed, num_layers=settings.num_layers)
        advance = partial(on_step, job, f"{name}, seed {seed}" if settings.seeds > 1 else name)
        history = Trainer(model, name, seed, corpus, settings, group).train(folder, advance)
        if history.diverged:
            advance(settings.steps)
        derived = [other for other in specs if other.trained_as == name]
        runs = score(model, spec, seed, history, corpus.held_out.to(group.device), settings, derived)
        comparison = dataclasses.replace(comparison, runs=(*comparison.runs, *runs))
        group.on_rank_zero(partial(folder.record, comparison))
    return comparison


def _environment(group: ProcessGroup) -> dict[str, str]:
    return {
        "posenc": posenc.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name(group.device) if group.device.type == "cuda" else platform.machine(),
        "processes": str(group.size),
        "threads": str(torch.get_num_threads()),
    }
