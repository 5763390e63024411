"""The dense feed-forward."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from tgi_py.specs.activation import Activation
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout
from tgi_py.specs.projection import Part, Projection


class Stacking(Enum):
    """The shape of a tensor that holds one projection of every expert."""

    OUTPUTS_FIRST = auto()  # [experts, outputs, inputs]
    INPUTS_FIRST = auto()  # [experts, inputs, outputs]
    FLAT = auto()  # DBRX's: [experts * width, hidden], for the down projection too


class Mlp(Sublayer, frozen=True, kw_only=True):
    """A dense MLP, or the form of each expert in a mixture. Defaults are Llama's.

    In an expert's names, `{}` is its number. Without that, each name is a stack of all experts.
    """

    width: int  # the intermediate size
    activation: Activation
    gated: bool = True  # act(gate) * up, as in SwiGLU
    limit: float | None = None  # gpt-oss's act(min(gate, limit)) * (clamp(up, ±limit) + 1)
    bias: bool = False
    # Gate and up; or one module, which holds both if the MLP is gated.
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    interleaved: bool = False  # in that one module, gate's and up's outputs alternate
    stacking: Stacking = Stacking.OUTPUTS_FIRST

    def under(self, module: str) -> "Mlp":
        """This MLP with Llama's names, as children of `module`."""
        up = (f"{module}.gate_proj", f"{module}.up_proj")
        return self.replace(up=up if self.gated else up[1:], down=f"{module}.down_proj")

    def layout(self, site: LayerSite, expert: tuple[int, int] | None = None) -> "MlpLayout":
        """Splits it along its width. `expert` is (index, number of experts), if it is one."""
        stacked = expert is not None and "{}" not in self.down

        def part(name: str, outputs: int, *rows: range) -> Part:
            if not stacked:
                return site.part(name.format(expert[0]) if expert else name, outputs, *rows)
            suffix = ".weight" if name.endswith(".weight") else ""
            stack = site.part(name.removesuffix(suffix), outputs, *rows)
            return replace(stack, expert=expert, suffix=suffix, flat=self.stacking is Stacking.FLAT)

        width, local = self.width, site.split.inner(self.width)
        if not self.gated or len(self.up) == 2:
            parts = [part(name, width, local) for name in self.up]
        elif self.interleaved:
            rows = range(2 * local.start, 2 * local.stop)
            parts = [part(self.up[0], 2 * width, rows[0::2], rows[1::2])]
        else:
            up_rows = range(width + local.start, width + local.stop)
            parts = [part(self.up[0], 2 * width, local, up_rows)]
        up = site.column_parallel(parts, self.bias)
        whole_down = part(self.down, site.hidden, range(site.hidden))
        down = site.row_parallel(whole_down, width, local, self.bias)
        if stacked:
            up = replace(up, transposed=self.stacking is Stacking.INPUTS_FIRST)
            down = replace(down, transposed=self.stacking is not Stacking.OUTPUTS_FIRST)
        return MlpLayout(self, up, down)


@dataclass(frozen=True, slots=True)
class MlpLayout(SublayerLayout):
    """The weights of one shard's slice of a dense MLP, or of one expert."""

    spec: Mlp
    up: Projection  # gate|up, if gated
    down: Projection
