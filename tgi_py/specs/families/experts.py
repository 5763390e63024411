"""Mixtures of experts that several families read from their configs in the same way."""

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import read_experts
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.routing import Scoring
from tgi_py.specs.spec import DecoderSpec


def read_biased_experts(config: Config, dense: Mlp, block: str = "mlp") -> MoE:
    """DeepSeek-V3's routed experts: sigmoid scores, a selection bias, groups and a scale.

    `block` is the module that holds `gate` and `experts`. There is no shared expert yet.
    """
    moe = read_experts(config, dense, "moe_intermediate_size")
    moe = moe.replace(
        expert=moe.expert.under(f"{block}.experts.{{}}"),
        router=f"{block}.gate",
        selection_bias=f"{block}.gate.e_score_correction_bias",
    ).routed(
        scoring=Scoring.SIGMOID,
        renormalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
    )
    return with_groups(moe, config)


def read_granite_experts(config: Config, dense: Mlp) -> MoE:
    """Granite's routed experts, which are stored as two stacks."""
    moe, block = read_experts(config, dense), "block_sparse_moe"
    up, down = f"{block}.input_linear.weight", f"{block}.output_linear.weight"
    expert = moe.expert.replace(up=(up,), down=down)
    return moe.replace(router=f"{block}.router.layer", expert=expert)


def with_groups(moe: MoE, config: Config, group_top: int = 2) -> MoE:
    """Limits a token to the experts of the best `topk_group` of `n_group` groups."""
    groups = config.integer("n_group", 1)
    chosen = config.integer("topk_group", groups, maximum=groups)
    if chosen == groups:
        return moe
    size, rest = divmod(moe.count, groups)
    if rest or size < group_top:
        raise config.bad("n_group", f"a divisor of {moe.count}, for groups of {group_top} or more")
    if chosen * size < moe.chosen:
        raise config.bad("topk_group", f"enough groups to hold {moe.chosen} experts")
    return moe.routed(groups=groups, chosen_groups=chosen, group_top=group_top)


def with_deepseek_layers(base: DecoderSpec, config: Config, moe: MoE) -> DecoderSpec:
    """Gives `moe`, and `n_shared_experts`, to every layer after `first_k_dense_replace`."""
    if count := config.optional_integer("n_shared_experts"):
        shared = base.first(Mlp).replace(width=count * moe.expert.width)
        moe = moe.replace(shared=shared.under("mlp.shared_experts"))
    first = config.integer("first_k_dense_replace", 0, minimum=0)
    step = config.integer("moe_layer_freq", 1)
    return base.map(Mlp, lambda i, mlp: mlp if i < first or i % step else moe)
