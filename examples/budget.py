"""Writes the best GGUF file that qjax can make within a number of bits for each weight.

python examples/budget.py --model=model-f16.gguf --text=calibration.txt --bits=4.5 --output=out.gguf
"""

import sys
from pathlib import Path

import jax.numpy as jnp
from absl import app, flags
from language_models import in_pieces, model_of
from vocabulary import Vocabulary

import qjax


def write(source: Path, output: Path, text: str, bits: float, context: int = 512) -> dict:
    file = qjax.load_gguf(source)
    model = model_of(file.metadata)
    params = {name: qjax.dequantize(w, jnp.float32) for name, w in file.items()}
    batches = [(piece,) for piece in in_pieces(Vocabulary(file.metadata).encode(text), context)]

    qparams = qjax.quantize_params(model, params, *batches[0], calibration=batches, bits=bits)

    tensors = {name: qparams[name] for name in file}
    metadata = {key: value for key, value in file.metadata.items() if key != "general.file_type"}
    qjax.save_gguf(output, tensors, metadata)
    return tensors


def main(_: list[str]) -> None:
    options = flags.FLAGS
    try:
        text = Path(options.text).read_text("utf-8-sig")
        tensors = write(options.model, options.output, text, options.bits, options.context)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(qjax.summary(tensors))


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF file of a float Llama or GPT-2.", required=True)
    flags.DEFINE_string("text", None, "To calibrate on: some 8,000 tokens.", required=True)
    flags.DEFINE_string("output", None, "The GGUF file to write.", required=True)
    flags.DEFINE_float("bits", 4.5, "For each weight, on average.")
    flags.DEFINE_integer("context", 512, "The tokens in each piece of the text.", lower_bound=1)
    app.run(main)
