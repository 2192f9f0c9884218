"""The comparison, from text to report."""

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import posenc
from posenc._progress import Report, silent
from posenc.lab.comparison.contestants import Contestant, Recipe, enter, new_model
from posenc.lab.comparison.corpus import Corpus, open_corpus
from posenc.lab.comparison.folder import Folder
from posenc.lab.comparison.page import render
from posenc.lab.comparison.records import VERSION, Comparison, Settings
from posenc.lab.comparison.scoring import score
from posenc.lab.comparison.summary import summarize
from posenc.lab.comparison.team import Team, join
from posenc.lab.comparison.training import Trainer


def compare(
    sources: str | Path | Sequence[str | Path] = (),
    *,
    output: str | Path,
    schemes: Sequence[str] | Mapping[str, Recipe] = posenc.SCHEMES,
    settings: Settings | None = None,
    encoding: str | None = None,
    report: Report = silent,
) -> Comparison:
    """Train one small byte-level language model with each scheme, and score held-out text at 1, 2, 4 and 8 lengths.

    Every scheme gets the same batches, schedule and initial shared weights. The same call resumes a comparison that was
    stopped, and returns one that has finished. Under torchrun, call it in every process.

    Args:
        sources: files, folders or `"-"` for standard input; by default the English text of Python's `help`.
        output: the folder for results.json and report.html. One that holds another comparison is refused.
        schemes: names from `posenc.SCHEMES`; or a dict from labels to such names, to functions that build an `Encoding`
            (called for each seed), or to `Encoding`s (copied for each seed, weights and all).
        encoding: the character encoding of files without a byte order mark; by default UTF-8.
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
    if not isinstance(settings := settings or Settings(), Settings):
        raise TypeError(f"settings must be a Settings, but got a {type(settings).__name__}; pass Settings(steps=...)")
    team, folder = join(settings.device), Folder(Path(output))
    settings = dataclasses.replace(settings, device=team.device.type)
    if team.size > settings.batch_size:
        raise ValueError(f"{team.size} processes cannot share a batch of {settings.batch_size}; raise --batch-size")
    if team.size > 1 and "-" in map(str, sources):
        raise ValueError("several processes cannot each read standard input; name a file")
    scratch = team.lead(partial(folder.check, sources))

    gpus = range(torch.cuda.device_count()) if team.size == 1 else [team.device]
    with torch.random.fork_rng(gpus if team.device.type == "cuda" else []), torch.enable_grad():
        with torch.device("cpu"):
            contestants = enter(schemes, settings)
        with open_corpus(sources, settings, encoding=encoding, scratch=None if team.rank else scratch) as corpus:
            if team.lead(lambda: corpus.text.sha256) != corpus.text.sha256:
                raise ValueError(f"rank {team.rank} read another text than rank 0; give every machine the same files")
            plan = Comparison(VERSION, settings, corpus.text, tuple(c.scheme for c in contestants), _environment(team))
            comparison = team.lead(partial(folder.claim, plan))
            if not comparison.scores:
                comparison = dataclasses.replace(comparison, environment=plan.environment)
                comparison = _complete(comparison, contestants, corpus, folder, team, silent if team.rank else report)
    team.lead(lambda: folder.finish(comparison, render(comparison)))
    return team.lead(lambda: comparison)  # the ranks' timings differ


def _complete(
    comparison: Comparison,
    contestants: list[Contestant],
    corpus: Corpus,
    folder: Folder,
    team: Team,
    report: Report,
) -> Comparison:
    """Train and score the runs that the comparison lacks."""
    settings = comparison.settings
    jobs = [(contestant, seed) for seed in range(settings.seeds) for contestant in contestants]

    def on_step(job: int, task: str, done: int) -> None:
        report("all schemes", job * settings.steps + done, len(jobs) * settings.steps)
        report(task, done, settings.steps)

    for job, (contestant, seed) in enumerate(jobs):
        name = contestant.scheme.name
        if any((run.scheme, run.seed) == (name, seed) for run in comparison.runs):
            continue
        model = new_model(contestant.make, settings, seed, num_layers=settings.num_layers)
        advance = partial(on_step, job, f"{name}, seed {seed}" if settings.seeds > 1 else name)
        history = Trainer(model, name, seed, corpus, settings, team).train(folder, advance)
        if history.diverged:
            advance(settings.steps)
        runs = score(model, contestant, seed, history, corpus.held_out.to(team.device), settings)
        comparison = dataclasses.replace(comparison, runs=(*comparison.runs, *runs))
        team.lead(partial(folder.record, comparison))
    return summarize(comparison)


def _environment(team: Team) -> dict[str, str]:
    return {
        "posenc": posenc.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name(team.device) if team.device.type == "cuda" else platform.machine(),
        "processes": str(team.size),
        "threads": str(torch.get_num_threads()),
    }
