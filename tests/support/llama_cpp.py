"""llama.cpp's own converter and quantiser, for the tests that `LLAMA_CPP` names a build for.

The folder holds `bin/llama-quantize`, and the source tree as `src/`. As a script, this converts the
tiny models in the folders that it is given, in one process, since the imports take longest.
"""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("LLAMA_CPP", ""))
needs_llama_cpp = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP is not set")


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]


def convert(folder, path, kind="f32"):
    script = BUILD / "src/convert_hf_to_gguf.py"
    run(sys.executable, script, folder, "--outtype", kind, "--outfile", path)
    return path


def convert_tiny(folders):
    """Writes F32.gguf in each folder, and fused.gguf with every fusion that the converter has."""
    run(sys.executable, "-m", __name__, *folders)


def quantize(source, kind):
    path = source.with_name(f"{source.stem}-{kind}.gguf")
    run(BUILD / "bin/llama-quantize", source, path, kind, 1)
    return path


def _convert_here(folder):
    import conversion
    import gguf

    from tests.support.gguf_files import tiny_vocabulary

    def set_vocab(self):
        """The converter knows a tokenizer by a hash of its output, and ours is made up."""
        for key, value in tiny_vocabulary(folder).items():
            kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else None
            self.gguf_writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))

    config = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = True  # transformers saves no multi-token prediction layers
    can_fuse = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[kind.model_arch]
    for name, fused in (("F32", False), ("fused", True)):
        model = kind(
            folder, gguf.LlamaFileType.ALL_F32, folder / f"{name}.gguf",
            eager=True, fuse_qkv=fused, fuse_gate_up_exps=fused and can_fuse,
        )  # fmt: skip
        model = getattr(model, "impl", model)
        model.set_vocab = set_vocab.__get__(model)
        model.write()


if __name__ == "__main__":
    sys.path[:0] = [str(BUILD / "src/gguf-py"), str(BUILD / "src")]
    for each in map(Path, sys.argv[1:]):
        try:
            _convert_here(each)
        except Exception:  # that model's test shows it
            (each / "failure.txt").write_text(traceback.format_exc())
