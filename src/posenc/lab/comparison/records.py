"""What a comparison is asked for and what it finds. These records, field for field, are the format of results.json."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from posenc import checks

#: Raise it when a field changes its meaning or goes, and keep the older files loading. A new field needs a default.
VERSION = 1
MULTIPLES = (1, 2, 4, 8)
VOCABULARY = 256
Precision = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How every scheme is trained and scored.

    Args:
        length: the bytes in a training sequence. Scores are at 1, 2, 4 and 8 times this.
        batch_size: the sequences in a step, over all processes together.
        learning_rate: the peak, reached after a twentieth of the steps; it then falls on a cosine to a tenth.
        seeds: how many times each scheme is trained, with seeds 0, 1, 2, …
        held_out: the most bytes to score. They are never more than a tenth of the text.
        precision: the two 16-bit choices use autocast, and keep the weights in float32.
        device: `"auto"` is a GPU if there is one.

    Examples:
        >>> Settings(length=128, seeds=3).lengths
        (128, 256, 512, 1024)
    """

    steps: int = 1400
    length: int = 64
    batch_size: int = 16
    dim: int = 64
    num_heads: int = 4
    num_layers: int = 2
    learning_rate: float = 3e-3
    seeds: int = 1
    held_out: int = 65536
    precision: Precision = "float32"
    device: str = "auto"

    def __post_init__(self) -> None:
        checked = {
            "steps": checks.integer("steps", self.steps, 1, 10**7),
            "length": checks.integer("length", self.length, 8, 2**16),
            "learning_rate": checks.number("learning_rate", self.learning_rate, above=0),
            "held_out": checks.integer("held_out", self.held_out, 1, 2**24),
            "precision": checks.choice("precision", self.precision, Precision),
            "device": str(self.device),
        }
        for name in ("batch_size", "dim", "num_heads", "num_layers", "seeds"):
            checked[name] = checks.width(name, getattr(self, name))
        vars(self).update(checked)  # as Python's own numbers, which JSON can hold
        if self.dim % self.num_heads:
            raise ValueError(f"dim={self.dim} must be a multiple of num_heads={self.num_heads}")
        if self.held_out < self.lengths[-1]:
            raise ValueError(f"held_out={self.held_out} must be at least 8 times length={self.length}; raise it")

    @property
    def lengths(self) -> tuple[int, ...]:
        """The sequence lengths that are scored."""
        return tuple(multiple * self.length for multiple in MULTIPLES)


@dataclass(frozen=True)
class Text:
    """The text, as UTF-8 after reading. `sources` is empty for the text that ships with Python."""

    sources: tuple[str, ...]
    sha256: str
    size: int
    held_out: int


@dataclass(frozen=True)
class Scheme:
    """An encoding. `fingerprint` is some outputs of an untrained model, by which a changed encoding is noticed."""

    name: str
    description: str
    parameters: int
    fingerprint: tuple[float, ...]


@dataclass(frozen=True)
class Run:
    """One scheme with one seed. Losses are in nats per byte.

    Args:
        losses: on the held-out text at each of `Settings.lengths`, or None where it could not run.
        unable: why it could not, where a loss is None.
        by_position: the held-out loss at each position, at the longest length that it could run.
        curve: up to 100 pairs of a step and the mean training loss since the pair before.
        bytes_per_second: of training, from the median step. None for a run like `+yarn`, which trains nothing.
        table: the first 128 positions and channels that a `Learned` table ended up with; for seed 0 only.
        openings: for a run that cannot reach the longest length, `by_position` on only the opening of each held-out
            passage. Those are the bytes that the other runs have at these positions.
    """

    scheme: str
    seed: int
    losses: tuple[float | None, ...]
    unable: str | None
    by_position: tuple[float, ...]
    curve: tuple[tuple[int, float], ...] = ()
    bytes_per_second: float | None = None
    table: tuple[tuple[float, ...], ...] = ()
    openings: tuple[float, ...] = ()


@dataclass(frozen=True)
class Score:
    """One scheme over all seeds: at each length, the mean loss and its standard deviation (None with one seed)."""

    scheme: str
    means: tuple[float | None, ...]
    spreads: tuple[float | None, ...]
    unable: str | None
    bytes_per_second: float | None

    def cells(self) -> list[str]:
        """The scheme, its losses and its speed, as text under `Comparison.headers`."""
        losses = [
            "cannot run" if mean is None else f"{mean:.3f}" + ("" if spread is None else f" ± {spread:.3f}")
            for mean, spread in zip(self.means, self.spreads, strict=True)
        ]
        return [self.scheme, *losses, "" if self.bytes_per_second is None else f"{self.bytes_per_second:,.0f}"]


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns, and writes as results.json.

    Args:
        environment: the versions of the libraries, and what the run ended on.
        scores: the runs, summed up over seeds.
        winners: at each length, the scheme that leads all others by more than the spread, or None.
        findings: what the scores do and do not show, in sentences.
    """

    version: int
    settings: Settings
    text: Text
    schemes: tuple[Scheme, ...]
    environment: dict[str, str]
    scores: tuple[Score, ...] = ()
    winners: tuple[str | None, ...] = ()
    findings: tuple[str, ...] = ()
    runs: tuple[Run, ...] = ()

    def headers(self) -> list[str]:
        """The headings for `Score.cells`."""
        lengths = [f"{length // self.settings.length}× ({length})" for length in self.settings.lengths]
        return ["scheme", *lengths, "bytes/s"]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1, allow_nan=False) + "\n"

    @classmethod
    def load(cls, path: str | Path) -> "Comparison":
        """Read a results.json, given the file or its folder."""
        path = Path(path, "results.json") if Path(path).is_dir() else Path(path)
        try:
            fields = json.loads(path.read_bytes())
            if not isinstance(fields, dict) or not {"version", "settings", "text", "schemes"} <= fields.keys():
                raise ValueError("it lacks version, settings, text or schemes")
            if fields["version"] == VERSION:
                return TypeAdapter(cls).validate_python(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"{path} is damaged ({'.'.join(map(str, fault['loc']))}: {fault['msg']})") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or is not from posenc compare ({error})") from None
        raise ValueError(f"{path} has format version {fields['version']!r}, but this reads {VERSION}; upgrade posenc")
