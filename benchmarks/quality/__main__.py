"""python -m benchmarks.quality SUITE"""

from benchmarks.support import command

SUITES = {
    "published": ("published:main", "five published models, with default arguments"),
    "calibration": ("calibration:main", "GPT-2's perplexity with and without an importance matrix"),
    "feedback": ("feedback:main", "error feedback beside an importance matrix"),
    "budget": ("budget:main", "GGUF files by a bit budget, beside llama.cpp's mixes"),
    "scales": ("scales:main", "a 3-bit model before and after training its scales"),
    "makers": ("makers:main", "other tools' checkpoints, beside their own decoding"),
    "export": ("export:main", "exported checkpoints, in transformers and here"),
    "porting": ("porting:main", "a GGUF file in transformers' Flax Llama"),
    "quantizers": ("quantizers:main", "each quantizer's error and time, beside ggml's"),
}

if __name__ == "__main__":
    command.run(__package__, SUITES)
