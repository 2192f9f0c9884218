"""Each verdict against the engine itself. `make test-engines` installs the engines and runs this."""

import json
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
import transformers

from posenc.pretrained import extend
from posenc.pretrained.extension.engines import ENGINES
from tests.engines import small, worker

pytestmark = pytest.mark.engines

ENVIRONMENTS = {"transformers-4": "transformers-4", "llama.cpp": "transformers-4", "mlx-lm": "mlx-lm"}
METHODS = ("extrapolate", "yarn", "linear", "ntk", "dynamic", "llama3", "interpolate", "append", "repeat")
#: In the loss of any one token. The engines approximate GELU in their own ways, which alone makes 0.002.
SAME, DIFFERENT = 0.005, 0.05
#: Their rows were read from the source: the engine cannot load a small random model of the type, or give its losses.
ONLY_READ = {
    "transformers-4": "",
    "llama.cpp": """bert dots1 ernie4_5_moe gpt_bigcode lfm2 lfm2_moe llama4_text modernbert qwen3_5_moe_text
        qwen3_5_text qwen3_next roberta xlm-roberta""",
    "mlx-lm": "gpt2 gpt_bigcode gpt_oss lfm2 lfm2_moe qwen3_5_moe_text qwen3_5_text",
}
CASES = [
    (engine, model_type)
    for engine in ENVIRONMENTS
    for model_type in sorted(" ".join(ENGINES[engine].types.values()).split())
    if model_type not in ONLY_READ[engine].split()
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives what `worker.run_transformers` gives here, or the engine's error as a string."""
    file = tmp_path_factory.mktemp("engines") / "inputs.npz"
    workers = {
        engine: subprocess.Popen(
            [worker.HOME / environment / "bin/python", worker.__file__, engine],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for engine, environment in ENVIRONMENTS.items()
    }

    def ask(engine, folder, inputs, *flags):
        np.savez(file, **inputs)
        print(json.dumps([str(folder), str(file), *flags]), file=workers[engine].stdin, flush=True)
        return json.loads(workers[engine].stdout.readline()) or np.load(file.with_name("result.npy"))

    yield ask
    for process in workers.values():
        process.communicate()


def distance(theirs, ours):
    assert not isinstance(theirs, str), theirs
    return np.abs(theirs - ours).max()


def verdict_of(done, engine):
    return next(verdict for verdict in done.engines if verdict.engine == engine)


def flags_of(verdict):
    return verdict.reason.partition("unless it is run with ")[2].split()


def extensions(source):
    """By each method that applies."""
    size = {"image_size": 24} if "pixel_values" in small.inputs(source) else {"length": small.LENGTH}
    for method in METHODS:
        try:
            yield extend(source, source.with_name(method), **size, method=method, replace_scaling=True, check=False)
        except ValueError as error:
            if "does not apply to" not in str(error):
                raise


@pytest.mark.parametrize(("engine", "model_type"), CASES)
def test_small_model(engine, model_type, run, tmp_path):
    small.save(tmp_path / "source", model_type)
    written = list(extensions(tmp_path / "source"))
    assert written
    for done in written:
        verdict, inputs = verdict_of(done, engine), small.inputs(done.output)
        ours, theirs = worker.run_transformers(done.output, inputs), run(engine, done.output, inputs)
        apart = np.inf if isinstance(theirs, str) else distance(theirs, ours)
        print(engine, model_type, done.method, verdict.honoured, apart)
        assert verdict.honoured is not None
        if verdict.honoured:
            assert distance(theirs, ours) < SAME, done.method
        elif "unless the config is written for" not in verdict.reason:  # only llama.cpp's server enforces the length
            assert apart > DIFFERENT, done.method
        if flags := flags_of(verdict):
            assert distance(run(engine, done.output, inputs, *flags), ours) < SAME, done.method


@pytest.mark.parametrize("model_type", ["llama", "phi3", "qwen2", "gemma3_text"])
@pytest.mark.parametrize("engine", ENVIRONMENTS)
def test_an_engine_refuses_a_method_that_only_posenc_applies(engine, model_type, run, tmp_path):
    small.save(tmp_path / "source", model_type)
    inputs = small.inputs(tmp_path / "source")
    assert not isinstance(run(engine, tmp_path / "source", inputs), str)
    done = extend(tmp_path / "source", tmp_path / "out", length=small.LENGTH, check=False)
    assert (done.method, verdict_of(done, engine).honoured) == ("rerope", False)
    assert "posenc" in run(engine, done.output, inputs).lower()


@pytest.mark.parametrize(
    ("model", "method", "length"),
    [
        ("HuggingFaceTB/SmolLM-135M", "yarn", 3072),
        ("EleutherAI/pythia-70m", "yarn", 4096),
        ("EleutherAI/pythia-70m", "ntk", 4096),
    ],
)
def test_trained_model(model, method, length, run, tmp_path, capsys):
    """The mean loss past the old length, on Python's own reference text."""
    done = extend(model, tmp_path / "out", length=length, method=method, check=False)
    ids = transformers.AutoTokenizer.from_pretrained(done.output)(topics["specialnames"]).input_ids[:length]
    assert len(ids) == length
    inputs, beyond = {"input_ids": np.array([ids])}, slice(done.before, None)
    ours = worker.run_transformers(done.output, inputs)[beyond].mean()
    lines = [f"{model}, {method}, tokens {done.before} to {length}: transformers {ours:.4f}"]
    for engine in ("transformers-4", "llama.cpp"):  # on Linux, mlx takes over a quarter of an hour for one of these
        verdict = verdict_of(done, engine)
        for flags in {(), tuple(flags_of(verdict))}:
            theirs = run(engine, done.output, inputs, *flags)
            assert not isinstance(theirs, str), theirs
            loss = theirs[beyond].mean()
            lines.append(f"  {' '.join((engine, *flags))} {loss:.4f}")
            assert abs(loss - ours) < SAME if verdict.honoured or flags else abs(loss - ours) > DIFFERENT, lines
    with capsys.disabled():
        print("", *lines, sep="\n")
