"""Where a type keeps its rotary settings, found by changing its config and asking its own rotary module."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args

import torch

from posenc.pretrained.describe.readers import reader_from
from posenc.pretrained.describe.readers.rotary import settings
from posenc.pretrained.describe.readers.rotary.spec import FRACTION, ORIGINAL, SECTIONS, AngleFormat
from posenc.pretrained.describe.readers.temperature import STRENGTH
from posenc.pretrained.runtime import angles
from tools.families import tiny
from tools.families.subject import Row, Subject
from tools.families.tiny import Raw, Refusal

_BASE = 777.0
_YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
_SIZE = re.compile(r"(^|_)(hidden_size|heads?|dim|embd|channels|d_model)$")


class Spellings:
    def __init__(self, subject: Subject, module: Any) -> None:
        self.subject, self.kind, self.module = subject, type(module), module
        self.start = subject.start | {
            key: value for key, value in tiny.NEEDED.get(subject.start["model_type"], {}).items() if "layer" not in key
        }
        given = getattr(subject.defaults, "rope_parameters", None) or {}
        self.labels = [
            key for key, value in given.items() if isinstance(value, dict) or (value is None and "attention" in key)
        ]
        self.labels.sort(key=lambda label: (bool(re.search("sliding|local|main", label)), label))
        if self.labels and "layer_types" in subject.raw:
            self.start |= {key: subject.raw[key] for key in ("layer_types", "num_hidden_layers")}

    def rows(self) -> list[Row]:
        """One for each type of layer, right about frequencies but not yet about which channels turn."""
        if not hasattr(self.subject.defaults, "rope_parameters"):
            fixed = {"rotary_dim": self.subject.key("rotary_dim"), "angles": "sines first"}
            if fixed["rotary_dim"] is None:
                raise Refusal("its rotary settings are not in rope_parameters")
            return [self._common() | fixed | self._sizes()]
        rows = [self._fitted(label) for label in self.labels or [None]]
        unchecked = sorted({tag for row in rows for tag in self._unchecked(row)})
        return [row | {"unchecked": unchecked} for row in rows]

    def agrees(self, row: Row, changes: Raw) -> bool | None:
        """None where transformers fails, and True where we refuse."""
        raw = self.start | changes
        try:
            (part,) = reader_from(row).read(raw)
        except (ValueError, TypeError):
            return bool(changes)
        if part.scheme == "none":
            return True
        try:
            module = self.kind(tiny.config_of(raw))
            errors = [
                angles.difference(module, part.encoding, row.get("layer_type"), row["angles"], length)
                for length in (2, 2 * part.length)
            ]
        except Exception:
            return None
        return max(errors) < angles.TOLERANCE

    def nested(self, entry: Raw) -> Raw:
        """A config's keys that give every type of layer this entry, on top of its own base and share."""
        entries = {}
        for label in self.labels or [None]:
            own = self._entry(label, {})
            keep = ("rope_theta", FRACTION, SECTIONS) if own.get("rope_type") != "proportional" else ("rope_theta",)
            entries[label] = {key: own[key] for key in keep if key in own} | entry if own else None
        return {"rope_parameters": entries.get(None, entries)}

    def _common(self) -> Row:
        if not (length := self.subject.key("max_position_embeddings")) or not tiny.is_count(length[1]):
            raise Refusal("its config gives no length for its rotation")
        return {
            "kind": "rotary",
            "length": length,
            "unit": "tokens" if any("ids" in name for name in self.subject.inputs) else "frames",
        }

    def _sizes(self) -> Row:
        key = self.subject.key
        return {"width": key("hidden_size", "embed_dim", "d_model"), "heads": key("num_attention_heads", "num_heads")}

    def _entry(self, label: str | None, changes: Raw, start: Raw | None = None) -> Raw:
        """What transformers makes of these keys; empty where it fails."""
        with suppress(Exception):
            given = tiny.config_of((start or self.start) | changes).rope_parameters
            return dict(given if label is None else given[label])
        return {}

    def _fitted(self, label: str | None) -> Row:
        row = self._common() | {"layer_type": label, "layer_types": self.labels} | self._defaults(label)
        if hasattr(self.module, SECTIONS):
            sections = getattr(self.module, SECTIONS)
            if not isinstance(sections, (list, tuple)):
                raise Refusal("its axes share the pairs of channels in a way of its own")
            row["sections"] = list(sections)
        sizes = self.subject.defaults.to_dict() | {"head_dim": None, "global_head_dim": None}
        probes = [
            {key: 2 * (value or 48)}
            for key, value in sizes.items()
            if _SIZE.search(key) and (tiny.is_count(value) or "head_dim" in key)
        ]
        probes += [
            {key: value // 2} for key, value in sizes.items() if re.search("heads?$", key) and tiny.is_count(value)
        ]
        if "qk_rope_head_dim" in sizes and self._entry(label, {}).get(FRACTION, 1) != 1:
            probes = [probe for probe in probes if "head_dim" not in probe]  # it must be the sum of the two parts
        saved = tiny.config_of(self.start).to_dict()
        for options in self._options(row):
            tried = row | options
            if self.agrees(tried, {}) and all(self.agrees(tried, probe) is not False for probe in probes):
                with suppress(ValueError):  # what transformers saves must not be refused
                    reader_from(tried).read(saved)
                    if self.agrees(tried, saved):
                        return tried | self._rules(tried)
        raise Refusal("its frequencies are not those of any rotation that we have")

    def _options(self, row: Row) -> Iterator[Row]:
        key, sizes = self.subject.key, self._sizes()
        head = ["head_dim", None]
        with suppress(Exception):  # a type whose layers differ may not say
            head = key("head_dim") or head
        widths = [sizes | {"head_dim": [head[0], None, *head[2:]]}, sizes | {"head_dim": head}, sizes]
        with suppress(Exception):
            own = self.subject.defaults.per_layer_config[row["layer_type"]].head_dim
            widths += [{"head_dim": [name, own]} for name in ("head_dim", "global_head_dim")]
        with suppress(Exception):
            if key("qk_nope_head_dim") and key("qk_rope_head_dim"):
                latent = {"head_dim": key("qk_rope_head_dim"), "unrotated": key("qk_nope_head_dim"), "channels": "last"}
                aliased = {"head_dim": [*key("qk_rope_head_dim")[:2], "head_dim"]}
                fixed = {"kept": [*row["kept"], FRACTION], "fraction": None, "rotated": None}
                widths = [latent, latent | aliased, latent | fixed, latent | {"head_dim": head}, *widths]
        for width in widths:
            for form in get_args(AngleFormat):
                for assignment in ("sectioned", "interleaved") if row.get("sections") else ("sectioned",):
                    yield width | {"angles": form, "assignment": assignment}

    def _defaults(self, label: str | None) -> Row:
        own = self._entry(label, {}, self.subject.start) or self._entry(label, {})
        if not own:
            return {
                "default_rule": None,
                "fills_entry": False,
                "base_key": None,
                "kept": [],
                "takes_rope_scaling": False,
            }
        plain = {"rope_type": "default"}
        bare = {"rope_parameters": {name: dict(plain) for name in self.labels} or plain}
        fallback = self._entry(label, bare, self.subject.start) or self._entry(label, bare)
        rule = {key: value for key, value in own.items() if key != "type"}
        row: Row = {"base": float(fallback.get("rope_theta") or own["rope_theta"]), "fraction": fallback.get(FRACTION)}
        words = sorted(set(re.findall(r"\w*(?:theta|rotary|base_freq)\w*", tiny.source_of(self.subject.defaults))))
        for inner, field, value in ("rope_theta", "base", _BASE), (FRACTION, "fraction", 0.375):
            keys = [inner, *words]
            given = next((key for key in keys if self._entry(label, {key: value}).get(inner) == value), None)
            later = next((key for key in keys if self._entry(label, bare | {key: value}).get(inner) == value), None)
            row[f"{field}_key"] = given or later
            if inner in rule and (given or (not later and row[field] == rule[inner])):
                row[field] = rule.pop(inner)
        if "partial_rotary_factor" in tiny.source_of(self.module) and self._takes_fraction(label):
            row["fraction"] = row["fraction"] or 1.0
        else:
            row["fraction"] = None
        for key in "rotary_dim", "qk_rope_head_dim":
            if self._entry(label, {key: 8}).get(FRACTION) != self._entry(label, {}).get(FRACTION) and row["fraction"]:
                row["rotated"] = [key, None]
        row["default_rule"] = {} if rule == plain else rule
        row["kept"] = [STRENGTH, ORIGINAL, "max_position_embeddings"] if STRENGTH in own else []
        row["original_length"] = getattr(self.subject.defaults, ORIGINAL, None)
        if label is not None:
            others = {name: self._entry(name, {}) for name in self.labels if name != label}
            row["fills_entry"] = bool(self._entry(label, {"rope_parameters": others}))
            scaled = self._entry(label, {"rope_scaling": _YARN})
            row["takes_rope_scaling"] = scaled.get("factor") == _YARN["factor"]
            row["yarn_defaults"] = {key: scaled[key] for key in ["attention_factor"] if key in scaled}
        return row

    def _takes_fraction(self, label: str | None) -> bool:
        with suppress(Exception):
            modules = [
                self.kind(tiny.config_of(self.start | self.nested({"rope_type": "default", FRACTION: share})))
                for share in (0.5, 1.0)
            ]
            half, whole = (getattr(module, f"{label}_inv_freq" if label else "inv_freq") for module in modules)
            return len(half) < len(whole)
        return True

    def _rules(self, row: Row) -> Row:
        """Its own ways with scaling rules. The source only suggests them: `_unchecked` runs each."""
        code, settings_code = tiny.source_of(self.module), tiny.source_of(self.subject.defaults)
        found = {
            "longrope_only": '"su"' in settings_code,
            "mscales": "short_mscale" in code,
            "alpha": "ntk_alpha" in code,
        }
        rules = dict(self._rule_cases(row | found))
        found["short_only"] = self.agrees(row | found, self.nested(rules["longrope"])) is False
        width = {"head_dim": reader_from(row).head_width(self.start)}
        cases = [self.subject.start | self.nested(rules["yarn"]) | given for given in ({}, width)]
        found["needs_head_dim"] = [self._builds(raw) for raw in cases] == [False, True]
        found["scales_scores"] = (
            "mscale" in code and not found["mscales"] and self._scales_scores(row | {"scales_scores": True})
        )
        return found

    def _builds(self, raw: Raw) -> bool:
        with suppress(Exception):
            return self.kind(tiny.config_of(raw)) is not None
        return False

    def _scales_scores(self, row: Row) -> bool:
        raws = [self.subject.raw | self.nested(_YARN | extra) for extra in ({}, {"mscale": 2.0, "mscale_all_dim": 2.0})]
        path = self.subject.on_identical_tokens.attentions[0].path
        before, after = (getattr(tiny.build(raw, "meta").get_submodule(path), "scaling", None) for raw in raws)
        if before != after and abs(settings.read(raws[1], reader_from(row)).score_factor - after / before) > 1e-6:
            raise Refusal("it scales its scores in a way of its own")
        return before != after

    def _rule_cases(self, row: Row) -> Iterator[tuple[str, Raw]]:
        (part,) = reader_from(row).read(self.start)
        pairs = getattr(part.encoding, "rotary_dim", 2) // 2
        factors = {
            "short_factor": torch.linspace(1, 2, pairs).tolist(),
            "long_factor": torch.linspace(2, 9, pairs).tolist(),
        }
        cases = {
            "linear": {"factor": 2.0},
            "dynamic": {"factor": 2.0},
            "yarn": _YARN,
            "longrope": factors | {ORIGINAL: 64},
            "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64},
            "proportional": {FRACTION: 0.5},
        }
        if row.get("short_only"):  # ours turns to the long factors, as the model was trained
            cases["longrope"]["long_factor"] = factors["short_factor"]
        extra = {"short_mscale": 1.25, "long_mscale": 1.25, ORIGINAL: 64} if row.get("mscales") else {}
        for name, case in cases.items():
            yield name, {"rope_type": name} | case | extra
        if row.get("alpha"):
            yield "dynamic", {"rope_type": "dynamic", "factor": 1.0, "alpha": 50.0}

    def _unchecked(self, row: Row) -> Iterator[str]:
        width = {"head_dim": reader_from(row).head_width(self.start)} if row["needs_head_dim"] else {}
        cases = list(self._rule_cases(row))
        failing = {name for name, case in cases if not self.agrees(row, self.nested(case) | width)}
        yield from failing
        usable = {"rope_type": "default"}
        if row["default_rule"] and self.agrees(row, self.nested(usable)) is False:
            usable = _YARN
            yield "default"
        if self.agrees(row, self.nested(usable | {"rope_theta": _BASE})) is False:
            raise Refusal("it does not take its base from rope_parameters")
        if self.agrees(row, self.nested({"rope_type": "default", FRACTION: 0.5})) is False:
            yield "fraction"
        if row.get("sections") and not self.agrees(row, {"rope_scaling": {"type": "mrope", SECTIONS: row["sections"]}}):
            yield "mrope"
        for name, case in cases:
            old = {"type" if key == "rope_type" else key: value for key, value in case.items()}
            is_usable = name in ("linear", "yarn", "longrope") and name not in failing
            if is_usable and not all(self.agrees(row, {"rope_scaling": rule} | width) for rule in (case, old)):
                yield "rope_scaling"
        tops = {
            "rope_theta": _BASE,
            row.get("base_key"): _BASE,
            FRACTION: 0.5,
            row.get("fraction_key"): 0.5,
            ORIGINAL: 32,
        }
        for key, value in tops.items():
            rule = self.nested(_YARN) | width if key == ORIGINAL else {}
            if key is not None and self.agrees(row, {key: value} | rule) is False and not (rule and "yarn" in failing):
                yield key
