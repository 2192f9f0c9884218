"""Runs checkpoints in one engine, in that engine's own environment: `python worker.py ENGINE`.

Each line of input is a JSON list: a checkpoint, an .npz file of inputs, and any flags for the engine. The result goes
to result.npy beside the inputs, and the reply is a line of JSON: null, or the engine's error.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HOME = Path(__file__).parents[2] / ".engines"


def losses(logits, ids):
    """Of each token but the first."""
    rows = (np.asarray(row, dtype=np.float64) for row in logits[:-1])
    return np.array([np.log(np.exp(row - row[token]).sum()) for row, token in zip(rows, ids[1:], strict=True)])


def run_transformers(folder, inputs):
    """A language model's losses, or else one channel of the last hidden state."""
    import torch
    import transformers

    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tensors = {key: torch.from_numpy(value) for key, value in inputs.items()}
    with torch.inference_mode():
        if name.endswith(("ForCausalLM", "LMHeadModel")):
            return losses(model(**tensors, use_cache=False).logits[0].numpy(), inputs["input_ids"][0])
        return model.base_model(**tensors)[0][0, :, 0].numpy()


def run_mlx(folder, inputs):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()  # it would call a C++ compiler for each new shape
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return losses(np.array(model(mx.array(inputs["input_ids"]))[0]), inputs["input_ids"][0])


def run_llama_cpp(folder, inputs, *flags):
    sys.path[:0] = [path for path in (str(HOME / "converter"), str(HOME / "converter/gguf-py")) if path not in sys.path]
    import conversion
    import gguf

    ids, config = inputs["input_ids"][0], json.loads((folder / "config.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        model, prompt, results = (Path(scratch, name) for name in ("model.gguf", "prompt.txt", "results.gguf"))
        converter = conversion.get_model_class(config["architectures"][0])(folder, gguf.LlamaFileType.ALL_F32, model)

        def spell_tokens_as_numbers():
            """So that every engine sees the same ids. RWKV's tokenizer simply takes the longest match."""
            converter.gguf_writer.add_tokenizer_model("rwkv")
            converter.gguf_writer.add_token_list([f"{token:06}" for token in range(config["vocab_size"])])

        converter.set_vocab = spell_tokens_as_numbers
        converter.write()
        prompt.write_text("".join(f"{token:06}" for token in ids))
        options = f"-c {len(ids)} -b {len(ids)} -t 1 -ctk f32 -ctv f32 -fa off -fit off".split()
        command = [HOME / "llama.cpp/bin/llama-results", "-m", model, "-f", prompt, "-o", results, *options, *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(done.stderr[-600:])
        tokens, logits = (tensor.data for tensor in gguf.GGUFReader(results).tensors)
        assert tokens.tolist() == ids.tolist()
        return losses(logits.reshape(len(ids), -1), ids)


def serve(run):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print too
    for line in sys.stdin:
        folder, inputs, *flags = json.loads(line)
        try:
            np.save(Path(inputs).with_name("result.npy"), run(Path(folder), dict(np.load(inputs)), *flags))
            error = None
        except Exception as failure:
            error = repr(failure)
        print(json.dumps(error), file=replies, flush=True)


if __name__ == "__main__":
    serve({"transformers-4": run_transformers, "mlx-lm": run_mlx, "llama.cpp": run_llama_cpp}[sys.argv[1]])
