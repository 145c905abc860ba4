"""Runs llama.cpp's own converter and quantizer, where the variables below say that they are.

As a program, it converts tiny checkpoints to float32: llama_cpp.py SOURCE model FOLDER... writes FOLDER/model.gguf.
It is a process of its own because the converter brings its own version of the `gguf` package.
"""

import json
import os
import subprocess
import sys
import traceback
from itertools import product
from pathlib import Path

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")  # a checkout
QUANTIZER = os.environ.get("LLAMA_QUANTIZE")  # the program llama-quantize
NEMOTRON_DEFAULTS = {"conv_kernel": 4, "layer_norm_epsilon": 1e-5}


def convert_tiny(folders, mmproj=False):
    """With `mmproj`, it also writes each FOLDER/mmproj.gguf."""
    subprocess.run([sys.executable, "-P", __file__, SOURCE, "mmproj" if mmproj else "model", *folders], check=True)


def convert(folder, path, *flags):
    command = [sys.executable, Path(SOURCE) / "convert_hf_to_gguf.py", folder, "--outfile", path, *flags]
    subprocess.run(command, check=True, capture_output=True)
    return path


def quantize(path, kind):
    quantized = path.with_name(f"{kind}.gguf")
    subprocess.run([QUANTIZER, path, quantized, kind, "1"], check=True, capture_output=True)
    return quantized


def _main(source, wanted, *folders):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import convert_hf_to_gguf as converter

    def class_without_vocabulary(*arguments, get_model_class=converter.get_model_class, **options):
        """The converter knows tokenizers by their hashes, and so refuses a tiny one."""
        model_class = get_model_class(*arguments, **options)
        for each in (model_class, *(inner for inner in vars(model_class).values() if isinstance(inner, type))):
            each.set_vocab = lambda model: None
        # A tiny checkpoint has no layers that predict further.
        model_class.no_mtp = getattr(model_class, "supports_mtp_export", False)
        return model_class

    def with_stated_keys(folder, *arguments, load_hparams=converter.ModelBase.load_hparams, **options):
        """transformers renames some keys that the converter looks for, and gives a dense Nemotron those of experts."""
        stated = json.loads((folder / "config.json").read_text())
        if "E" not in stated.get("hybrid_override_pattern", "E"):
            return {key: value for key, value in stated.items() if "expert" not in key} | NEMOTRON_DEFAULTS
        return stated | load_hparams(folder, *arguments, **options)

    converter.get_model_class = class_without_vocabulary
    converter.ModelBase.load_hparams = staticmethod(with_stated_keys)
    for folder, part in product(folders, dict.fromkeys(["model", wanted])):
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/{part}.gguf", "--no-lazy"]
        sys.argv.append("--mmproj" if part == "mmproj" else "--sentence-transformers-dense-modules")
        try:
            converter.main()
        except (Exception, SystemExit):
            Path(folder, "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    _main(*sys.argv[1:])
