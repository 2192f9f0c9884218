simd: str
openmp: int

def run(
    rotation: bool,
    dtype: int,
    layout: int,
    seq_axis: int,
    threads: int,
    cos_gain: float,
    sin_gain: float,
    input_scale: float,
    angles: tuple[object, ...],
    queries: tuple[int, int] | None,
    /,
    *operands: tuple[object, ...],
) -> None: ...
