"""The dense feed-forward."""

from dataclasses import dataclass, replace

from tgi_py.specs.activation import Activation
from tgi_py.specs.layers.base import LayerSite, Sublayer, SublayerLayout
from tgi_py.specs.projection import Part, Projection


class Mlp(Sublayer, frozen=True, kw_only=True):
    """A dense MLP, or the form of each expert in a mixture. Defaults are Llama's.

    In an expert's names, `{}` is its number. Without that, each name is a stack of all experts.
    """

    width: int  # the intermediate size
    activation: Activation
    gated: bool = True  # act(gate) * up, as in SwiGLU
    bias: bool = False
    # Gate and up; or one module, which holds both if the MLP is gated.
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"

    def under(self, module: str) -> "Mlp":
        """This MLP with Llama's three names, as children of `module`."""
        up = (f"{module}.gate_proj", f"{module}.up_proj")
        return self.replace(up=up, down=f"{module}.down_proj")

    def layout(self, site: LayerSite, expert: tuple[int, int] | None = None) -> "MlpLayout":
        """Splits it along its width. `expert` is (index, number of experts), if it is one."""

        def part(name: str, outputs: int, *rows: range) -> Part:
            if expert is None:
                return site.part(name, outputs, *rows)
            if "{}" in name:
                return site.part(name.format(expert[0]), outputs, *rows)
            suffix = ".weight" if name.endswith(".weight") else ""
            stacked = site.part(name.removesuffix(suffix), outputs, *rows)
            return replace(stacked, expert=expert, suffix=suffix)

        width, local = self.width, site.split.inner(self.width)
        if self.gated and len(self.up) == 1:
            up_rows = range(width + local.start, width + local.stop)
            up = [part(self.up[0], 2 * width, local, up_rows)]
        else:
            up = [part(name, width, local) for name in self.up]
        down = part(self.down, site.hidden, range(site.hidden))
        return MlpLayout(
            self,
            up=site.column_parallel(up, self.bias),
            down=site.row_parallel(down, width, local, self.bias),
        )


@dataclass(frozen=True, slots=True)
class MlpLayout(SublayerLayout):
    """The weights of one shard's slice of a dense MLP, or of one expert."""

    spec: Mlp
    up: Projection  # gate|up, if gated
    down: Projection
