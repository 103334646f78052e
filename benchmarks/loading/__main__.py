"""python -m benchmarks.loading SUITE"""

from benchmarks.support import command

SUITES = {
    "gguf": ("gguf_files:main", "each format, beside a copy of the file"),
    "safetensors": ("safetensors_files:main", "each scheme, beside a GGUF file of its size"),
    "makers": ("makers:main", "the makers' own exports, beside their own decoders"),
    "startup": ("startup:main", "a 4.9 GB model up to its first token, beside libllama"),
}

if __name__ == "__main__":
    command.run(__package__, SUITES)
