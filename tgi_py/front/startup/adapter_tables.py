"""Serves an adapter that brings its own embedding or LM head: `modules_to_save`, or added tokens.

A batch has one embedding and one head, so the default adapter's take the place of the checkpoint's.
They are read from the adapter's file like any other weights, and so are sharded and quantised too.
"""

from dataclasses import replace
from typing import NamedTuple

from tgi_py.errors import Fault
from tgi_py.front.lora.peft_config import LoraConfig, read_config, whole_tensors
from tgi_py.front.startup.resolve_adapters import ResolvedAdapter
from tgi_py.protocol.lora_payload import module_key
from tgi_py.specs import DecoderSpec
from tgi_py.specs.spec import Names
from tgi_py.store.weight_files import WeightIndex


class TableSwap(NamedTuple):
    """A model with an adapter's tables in it."""

    spec: DecoderSpec  # not yet matched to the tensors
    base: WeightIndex  # the checkpoint, less what is replaced
    own: WeightIndex  # the adapter's tables, under the checkpoint's names


def swap_tables(
    spec: DecoderSpec,
    matched: DecoderSpec,
    base: WeightIndex,
    adapter: ResolvedAdapter,
    merging: bool,
) -> TableSwap | None:
    """None if the adapter runs on the checkpoint's own tables. Raises `Fault`.

    `matched` is `spec` with the checkpoint's names.
    """
    tensors = adapter.weights.tensors
    try:
        config, saved = read_config(adapter.config, quiet=True), whole_tensors(tensors)
    except Fault:  # loading the adapter reports it
        return None
    embedding, head = _table_modules(matched.names)
    # By the checkpoint's name: the adapter's.
    own = {
        f"{table}.{kind}": name
        for table in (embedding, head)
        for (module, kind), name in saved.items()
        if module_key(module) == module_key(table)
    }
    rows = {tensors[name].shape[:1] for name in own.values()}
    is_trained = _trains(config, embedding) or _trains(config, head)
    is_resized = bool(rows - {(spec.vocab_size,)})
    weights = [name for name in own if name.endswith(".weight")]
    if not weights or not (is_trained or is_resized or (merging and matched.tied)):
        return None

    # PEFT gives each of `modules_to_save` a copy of its own, which ends a tie.
    tied = matched.tied and (config.ensure_weight_tying or not is_trained)
    renamed = {
        name: name for name in base.tensors if name.rpartition(".")[0] not in (embedding, head)
    }
    for table, other in ((embedding, head), (head, embedding)):
        if tied and f"{table}.weight" not in own:
            own[f"{table}.weight"] = own[f"{other}.weight"]
        is_replaced = f"{table}.weight" in own
        stored = [name for name in base.tensors if name.rpartition(".")[0] == table]
        for name in stored:
            if name not in own and (not is_replaced or name.endswith(".bias")):
                renamed[name] = name
        if matched.tied and not is_replaced and f"{table}.weight" not in stored:
            renamed[f"{table}.weight"] = f"{other}.weight"

    vocab_size = next(iter(max(rows)), 0)
    width = matched.embedding_width or matched.hidden
    fits = all(tensors[own[name]].shape == (vocab_size, width) for name in weights)
    if not fits or (is_resized and not {f"{embedding}.weight", f"{head}.weight"} <= own.keys()):
        shapes = " and ".join(f"{name} {list(tensors[own[name]].shape)}" for name in weights)
        raise Fault(
            "adapter-misfit",
            f"The adapter has {shapes}, where this model has {[spec.vocab_size, width]}",
            "use it with the model that it was trained on; after adding tokens, save it with "
            "save_embedding_layers=True",
        )
    return TableSwap(
        replace(spec, vocab_size=vocab_size, tied=tied, tables_from=adapter.weights.fingerprint),
        base.renamed(renamed),
        adapter.weights.renamed(own),
    )


def _table_modules(names: Names) -> tuple[str, str]:
    return names.prefix + names.embedding, names.head


def _trains(config: LoraConfig, module: str) -> bool:
    return any(module_key(name) == module_key(module) for name in config.modules_to_save)
