"""Turns a resolved model into the request that the shards load it by."""

from msgspec.structs import replace

from tgi_py.front.lora.flags import may_load_adapters, merged_adapter
from tgi_py.front.startup.download import ModelDownload
from tgi_py.front.startup.model import ResolvedModel
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.load import LoadRequest
from tgi_py.specs import DecoderSpec
from tgi_py.specs.medusa import MedusaSpec


async def build_load_request(
    model: ResolvedModel, download: ModelDownload, tokenizer: Tokenizer, world_size: int = 1
) -> LoadRequest:
    """Also fetches the adapter of --merge-adapter-weights. Raises `Fault`."""
    # Other hosts download by these settings: they need the exact commit, and none of the keys.
    revision = model.commit or model.settings.revision
    draft = model.draft.spec if model.draft else None
    return LoadRequest(
        settings=replace(
            model.settings, revision=revision, api_key=None, admin_key=None, shard_secret=None
        ),
        model_type=model.model_type,
        spec=model.spec,
        stored_dtype=model.stored_dtype,
        checkpoint=download.checkpoint,
        tokenizer=tokenizer.json,
        eos_token_ids=tokenizer.eos_token_ids,
        merged_adapter=await merged_adapter(model.settings, model.spec),
        draft_spec=draft if isinstance(draft, DecoderSpec) else None,
        medusa=draft if isinstance(draft, MedusaSpec) else None,
        draft_checkpoint=download.draft_checkpoint,
        may_load_adapters=may_load_adapters(model.settings),
        world_size=world_size,
    )
