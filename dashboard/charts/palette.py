"""One colour and shape for each variant, on every page and in every figure."""

from collections.abc import Iterable

INK = "currentColor"  # the colour of the text, which follows the light or dark theme
GREY = "#888"
# The first six and `INK` are Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = tuple("#0072B2 #E69F00 #009E73 #D55E00 #CC79A7 #56B4E9 #8A63D2 #8FA31E #9C6B3F".split())
BLUE, VERMILION = COLOURS[0], COLOURS[3]
SHAPES = (
    *"square diamond triangle-up triangle-down cross triangle-right triangle-left circle".split(),
    "M0,-1.2L.35,-.45L1.14,-.37L.55,.2L.7,.97L0,.6L-.7,.97L-.55,.2L-1.14,-.37L-.35,-.45Z",  # star
    "M-1,-.5L-.5,-1L0,-.5L.5,-1L1,-.5L.5,0L1,.5L.5,1L0,.5L-.5,1L-1,.5L-.5,0Z",  # saltire
    "M-.9,-1H.9L.2,0L.9,1H-.9L-.2,0Z",  # hourglass
)
BASELINES = {"mha": "circle", "released": "square"}
# These variants look the same in every store, so different people's figures agree. Only append.
FIXED = tuple(
    """
    gqa-2 mqa q-k=v q=k-v q=k=v q-gqa-2 q-mqa q=k=v+ local-global q=k-v+ mla swa gated dsa
    gated-mla gated-deltanet kda lightning hybrid-deltanet linear mamba2 hybrid-kda
    hybrid-lightning hybrid-mamba2 gqa-4 gqa-8 gqa q-gqa-8 attention q-gqa-4
    gta gta-2 cla-2 low-rank
    """.split()
)


class Palette:
    """The style of each variant. Nine colours and eleven shapes give 99 different styles."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        """Names that are not in `FIXED` get the next styles, in the order given."""
        order = dict.fromkeys(name for name in (*FIXED, *names) if name not in BASELINES)
        self._places = {name: place for place, name in enumerate(order)}

    def of(self, name: str) -> dict[str, str]:
        """Return the name, colour and shape as the fields of a chart's row."""
        if name in BASELINES:
            return {"variant": name, "colour": INK, "shape": BASELINES[name]}
        place = self._places.setdefault(name, len(self._places))
        colour, shape = COLOURS[place % len(COLOURS)], SHAPES[place % len(SHAPES)]
        return {"variant": name, "colour": colour, "shape": shape}
