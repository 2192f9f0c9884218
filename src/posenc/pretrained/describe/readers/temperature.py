"""A temperature on the queries of layers that also rotate, set inside `rope_parameters`."""

from dataclasses import dataclass, field

from posenc import QueryTemperature, checks
from posenc.pretrained.describe.readers.base import ConfigReader, Part
from posenc.pretrained.source.keys import Config, mapping

STRENGTH, PERIOD = "llama_4_scaling_beta", "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class TemperatureReader(ConfigReader):
    default: Config = field(default_factory=dict)  # the two settings, for a config with no rope_parameters

    def read(self, config: Config) -> list[Part]:
        given = mapping("rope_parameters", config.get("rope_scaling") or config.get("rope_parameters", self.default))
        if missing := [key for key in (STRENGTH, PERIOD) if (given or self.default).get(key) is None]:
            raise ValueError(f"this model type needs {' and '.join(missing)} in rope_parameters; add that")
        given = given or dict(self.default)
        encoding = QueryTemperature(checks.number(STRENGTH, given[STRENGTH]), checks.integer(PERIOD, given[PERIOD], 1))
        shown, remarks = ("strength", "length", "start"), ("on the queries, besides the rotation",)
        return [
            Part(reader=self, name=self.name, scheme="temperature", encoding=encoding, shown=shown, remarks=remarks)
        ]
