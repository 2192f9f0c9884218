"""What a check of the decoding, or against a reference, says of the model as a whole."""

from dataclasses import dataclass


@dataclass
class Outcome:
    """`problem` is about an added table. Those of the layers are put into their readings."""

    problem: str = ""
    doubt: str = ""
