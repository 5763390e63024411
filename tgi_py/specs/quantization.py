"""How a model's weights are quantised: by its checkpoint, or by `--quantize` at load."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Annotated, Any, NoReturn

import msgspec

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.block_formats import BLOCK_FORMATS
from tgi_py.specs.projection import Part, Role

RawConfig = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...] | None]
_Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]

_SUPPORTED_FORMATS = "GPTQ, AWQ, bitsandbytes, fp8, MXFP4, NVFP4 or compressed-tensors"

# Tensors that a quantised module may also have. Calibration's scales for activations are among
# them: they are accepted, but never applied.
_OPTIONAL_TENSORS = (
    "g_idx", "weight_g_idx", "weight_zero_point", "weight_shape", "weight_format", "bias",
    "input_scale", "input_global_scale", "input_zero_point",
    "input_scale_ub", "activation_scale",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class QuantScheme:
    """A weight quantisation scheme: its bits, its groups, and whether it is applied at load."""

    name: str  # a value of `--quantize`
    code_bits: int  # of each quantised value
    group: int | None = None  # inputs that share a scale; None is a whole row
    scale_bits: int = 16  # for each group, with its zero point
    stored: bool = False  # the checkpoint is quantised already
    row_group: int = 1  # outputs that share a scale, in formats scaled by block
    zero_offset: int = 0  # GPTQ's first version stores each zero point minus one
    # For the memory estimate: patterns of the modules that the checkpoint stores another way, and
    # their bits per weight, or None if they are dense. Loading goes by the tensors instead.
    exceptions: tuple[tuple[str, float | None], ...] = ()
    # Of a GGUF file: the format of each quantised tensor, by the tensor's name.
    block_formats: dict[str, str] = field(default_factory=dict, hash=False)

    def for_role(self, role: Role) -> "QuantScheme | None":
        """The scheme for one kind of matrix. None leaves it dense."""
        if role is Role.BODY:
            return self
        if role is Role.SMALL or self.name not in ("int8", "int4"):
            return None
        # The LM head keeps 8 bits, because its errors go straight into the logits.
        return AT_LOAD["int8"] if role is Role.HEAD else self

    def bits(self, role: Role, module: str = "") -> float | None:
        """Bits per weight in memory, scales included. None if the matrix stays dense."""
        for pattern, bits in self.exceptions:
            if _matches(pattern, re.sub(r"experts\.\d+", "experts.0", module)):
                return bits
        if (scheme := self.for_role(role)) is None:
            return None
        code_bits = 4 if scheme.code_bits <= 4 else 8
        return code_bits + (scheme.scale_bits / scheme.group if scheme.group else 0)

    def row_bits(self, role: Role, part: Part, columns: range) -> float | None:
        """Bits in memory for these columns of one of a part's rows. None if it stays dense."""
        if not self.block_formats:
            bits = self.bits(role, part.module)
            return bits and bits * len(columns)
        if (name := self.block_formats.get(part.module + part.suffix)) is None:
            return None
        form = BLOCK_FORMATS[name]  # a shard holds whole blocks
        blocks = -(-columns.stop // form.size) - columns.start // form.size
        return blocks * form.size * form.memory_bits

    def tensors(self, part: Part, inputs: int, names: Container[str]) -> Shapes:
        """The names and shapes of a quantised module's tensors. Empty for a dense module.

        A shape is None if the config does not determine it; `weights.formats` checks those.
        """

        def has(*suffixes: str) -> bool:
            return any(part.tensor(suffix, names) in names for suffix in suffixes)

        shapes = self._required_tensors(part.outputs, inputs, has) if self.stored else {}
        if shapes and part.expert:
            shapes = dict.fromkeys(shapes)
        if shapes:
            shapes |= dict.fromkeys(filter(has, _OPTIONAL_TENSORS))
        return {part.tensor(suffix, names): shape for suffix, shape in shapes.items()}

    def _required_tensors(self, outputs: int, inputs: int, has: Callable[..., bool]) -> Shapes:
        if has("qweight", "qzeros"):
            return dict.fromkeys(("qweight", "qzeros", "scales"))
        if has("blocks"):
            return dict.fromkeys(("blocks", "scales"))
        if has("weight_packed"):
            overall = filter(has, ["weight_global_scale"])
            return dict.fromkeys(("weight_packed", "weight_scale", *overall))
        if has("weight_scale_2"):
            return dict.fromkeys(("weight", "weight_scale", "weight_scale_2"))
        for scale in ("weight_scale", "weight_scale_inv"):
            if has(scale):
                return {"weight": (outputs, inputs), scale: None}
        if has("SCB"):
            return {"weight": (outputs, inputs), "SCB": (outputs,)}
        if has("weight.absmax", "weight.quant_map"):
            kind = "nf4" if has("weight.quant_state.bitsandbytes__nf4") else "fp4"
            parts = ["absmax", "quant_map", f"quant_state.bitsandbytes__{kind}"]
            if has("weight.nested_absmax", "weight.nested_quant_map"):
                parts += ["nested_absmax", "nested_quant_map"]
            return dict.fromkeys(["weight", *(f"weight.{part}" for part in parts)])
        return {}

    def check(self, names: Collection[str]) -> None:
        """Raises `Fault` if the checkpoint should be quantised, but has no quantised tensor."""
        suffixes = (".qweight", "_packed", "_scale", "_scale_inv", "_blocks", ".SCB", ".absmax")
        has_any = self.block_formats or any(name.endswith(suffixes) for name in names)
        if self.stored and not has_any:
            raise Fault(
                "quantization-mismatch",
                f"{self.name} weights are asked for, but the checkpoint holds none",
                f"name a {self.name} checkpoint, or round this one with --quantize int4 or int8",
            )


# The schemes that `--quantize` can apply to a dense checkpoint as it loads, by name.
AT_LOAD = {
    scheme.name: scheme
    for scheme in (
        QuantScheme("int8", 8, 32),
        QuantScheme("int4", 4, 32),
        QuantScheme("eetq", 8),
        QuantScheme("bitsandbytes", 8),
        QuantScheme("bitsandbytes-nf4", 4, 64, scale_bits=32),
        QuantScheme("bitsandbytes-fp4", 4, 64, scale_bits=32),
        QuantScheme("fp8", 8),
    )
}


def gguf_scheme(types: Mapping[str, str]) -> QuantScheme | None:
    """The scheme of a GGUF file, from each tensor's type. None if they are all floats."""
    quantized = {tensor: name for tensor, name in types.items() if name in BLOCK_FORMATS}
    if not quantized:
        return None
    formats = [BLOCK_FORMATS[name] for name in quantized.values()]
    bits, block = min(form.code_bits for form in formats), max(form.size for form in formats)
    return QuantScheme("gguf", bits, block, stored=True, block_formats=quantized)


@lru_cache(maxsize=4096)
def _matches(pattern: str, module: str) -> bool:
    return re.search(pattern, module) is not None


def _pattern(modules: Iterable[str]) -> str:
    """One regular expression for a config's list of modules: names, globs or "re:" expressions.

    What comes before "layers." is dropped, since a wrapper's prefix is not known yet.
    """

    def translate(entry: str) -> str:
        if entry.startswith("re:"):
            return f"^(?:{entry.removeprefix('re:')})"
        glob = re.sub(r"^(model\.|language_model\.)+(?=layers\.)", "", entry)
        return rf"(^|\.){'.*'.join(map(re.escape, glob.split('*')))}($|\.)"

    return re.compile("|".join(map(translate, modules)) or "$^").pattern


def _refuse(what: str) -> NoReturn:
    raise Fault(
        "quantization-unsupported",
        f"{what} is not supported",
        f"use a {_SUPPORTED_FORMATS} checkpoint, or the 16-bit model with --quantize int4 or int8",
    )


def _group_size(size: Any) -> int | None:
    return size if isinstance(size, int) and size > 0 else None


def _block(size: Any) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the config gives them."""
    return msgspec.convert(size, tuple[_Positive, _Positive]) if size else None


_COMPRESSED_KINDS = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")


def _gptq(config: RawConfig) -> QuantScheme:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        _refuse(f"GPTQ repacked in the format '{layout}'")
    if (bits := config.get("bits", 4)) not in (2, 3, 4, 8):
        _refuse(f"GPTQ with {bits} bits")
    if config.get("pack_dtype", "int32") != "int32":
        _refuse(f"GPTQ packed as {config['pack_dtype']}")
    group = _group_size(config.get("group_size", 128))
    return QuantScheme("gptq", bits, group, 24, stored=True, zero_offset=int(layout == "gptq"))


def _awq(config: RawConfig) -> QuantScheme:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout != "gemm":
        _refuse(f"AWQ in the layout '{layout}'")
    if (bits := config.get("bits", 4)) != 4:
        _refuse(f"AWQ with {bits} bits")
    return QuantScheme("awq", 4, _group_size(config.get("group_size", 128)), 24, stored=True)


def _bitsandbytes(config: RawConfig) -> QuantScheme:
    name = "bitsandbytes"
    if config.get("load_in_4bit") or config.get("_load_in_4bit"):
        name += "-nf4" if config.get("bnb_4bit_quant_type") == "nf4" else "-fp4"
    return replace(AT_LOAD[name], stored=True)


def _fp8(config: RawConfig) -> QuantScheme:
    if config.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        _refuse(f"fp8 in the format {config['fmt']}")
    rows, group = _block(config.get("weight_block_size")) or (1, None)
    return QuantScheme("fp8", 8, group, 32, stored=True, row_group=rows)


def _mxfp4(config: RawConfig) -> QuantScheme:
    return QuantScheme("mxfp4", 4, 32, stored=True)


def _modelopt(config: RawConfig) -> QuantScheme | None:
    """NVIDIA's Model Optimizer: NVFP4, fp8, or a mix of the two."""
    if not (algorithm := config.get("quant_algo")):
        return None  # it calibrated only the KV cache
    layers = config.get("quantized_layers") or {}
    by_module = {name: str(layer.get("quant_algo")).upper() for name, layer in layers.items()}
    algorithms = {str(algorithm).upper(), *by_module.values()} - {"MIXED_PRECISION"}
    fp8 = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"}
    if others := algorithms - fp8 - {"NVFP4", "W4A16_NVFP4"}:
        _refuse(f"ModelOpt's {min(others)}")
    if algorithms and algorithms <= fp8:
        return QuantScheme("fp8", 8, stored=True)
    wide = _pattern(name for name, each in by_module.items() if each in fp8)
    return QuantScheme("nvfp4", 4, 16, stored=True, exceptions=((wide, 8),))


def _compressed_tensors(config: RawConfig) -> QuantScheme:
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse(f"compressed-tensors' sparse format '{config['sparsity_config']['format']}'")
    if config.get("transform_config"):
        _refuse("compressed-tensors with a transform_config")
    schemes = []
    for group in (config.get("config_groups") or {}).values():
        layout = group.get("format") or config.get("format")
        if layout not in [f"{kind}-quantized" for kind in _COMPRESSED_KINDS]:
            _refuse(f"compressed-tensors' format '{layout}'")
        weights = group.get("weights") or {}
        if (bits := weights.get("num_bits", 8)) not in (4, 8):
            _refuse(f"compressed-tensors with {bits} bits")
        by_row = 1, _group_size(weights.get("group_size"))
        rows, size = _block(weights.get("block_structure")) or by_row
        schemes.append(QuantScheme("compressed-tensors", bits, size, stored=True, row_group=rows))
    if not schemes:
        _refuse("compressed-tensors without config_groups")
    return max(schemes, key=lambda scheme: (scheme.code_bits, scheme.row_group))


# By `quant_method`.
_READERS: dict[str, Callable[[RawConfig], QuantScheme | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "gguf": lambda config: gguf_scheme(config.get("tensor_types")),  # type: ignore[arg-type]
}


def _checkpoint_scheme(config: RawConfig) -> QuantScheme | None:
    """The scheme that config.json declares, or None for a dense checkpoint."""
    if not (section := config.get("quantization_config") or config.get("compression_config")):
        text = config.get("text_config")
        return _checkpoint_scheme(text) if isinstance(text, Mapping) else None
    try:
        # Early bitsandbytes and GPTQ configs name no method.
        default_method = "bitsandbytes" if "load_in_8bit" in section else "gptq"
        method = str(section.get("quant_method", default_method)).lower()
        if "quant_method" not in section and "mode" in section:
            method = "mlx"
        if method == "modelopt" or ("quant_method" not in section and "quant_algo" in section):
            # Its own file, hf_quant_config.json, has the settings one level down.
            method, section = "modelopt", section.get("quantization", section)
        if method not in _READERS:
            _refuse(f"The checkpoint's quantisation, '{method}',")
        scheme = _READERS[method](section)
        keys = ("modules_to_not_convert", "ignore", "exclude_modules")
        dense = _pattern(module for key in keys for module in section.get(key) or ())
        return scheme and replace(scheme, exceptions=((dense, None), *scheme.exceptions))
    except (AttributeError, TypeError, ValueError, re.error):
        _refuse(f"The malformed quantization_config {section!r:.200}")


def quant_scheme_of(config: RawConfig, settings: Settings) -> QuantScheme | None:
    """What config.json and `--quantize` ask for. Raises `Fault` if it cannot be done."""
    flag, stored = settings.quantize, _checkpoint_scheme(config)
    if flag is None:
        return stored
    if flag not in (*AT_LOAD, "gptq", "marlin", "awq", "compressed-tensors"):
        _refuse(f"--quantize {flag}")
    if stored is None:
        if flag == "compressed-tensors":
            _refuse("--quantize compressed-tensors without a quantization_config in config.json")
        # Early GPTQ and AWQ uploads keep their settings outside config.json. The defaults do
        # for them, since the tensors' shapes give the bits and the group size.
        return AT_LOAD.get(flag) or (_awq({}) if flag == "awq" else _gptq({}))
    aliases = {"gptq": ("marlin",), "awq": ("marlin", "gptq"), "compressed-tensors": ("fp8",)}
    if flag not in (stored.name, stored.name.partition("-")[0], *aliases.get(stored.name, ())):
        raise Fault(
            "quantization-mismatch",
            f"--quantize {flag} is given, but the checkpoint is already {stored.name}",
            "leave --quantize out, or name the 16-bit model",
        )
    return stored
