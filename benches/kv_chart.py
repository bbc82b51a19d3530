"""Draws the README's chart from kv.py's rates. Needs matplotlib."""

from pathlib import Path

COLOURS = {"Longshore": "#1f6fb2", "SGLang": "#b0b7bf"}


def draw(panels: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """`panels` holds each rival's share of the link, by title and case."""
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 10})
    figure, axes = pyplot.subplots(1, len(panels), figsize=(10, 4), sharey=True, layout="constrained")
    for axis, (title, cases) in zip(axes, panels.items(), strict=True):
        for n, (rival, colour) in enumerate(COLOURS.items()):
            shares = [rivals.get(rival, 0) for rivals in cases.values()]
            bars = axis.barh(
                [row + 0.4 * n - 0.2 for row in range(len(cases))], shares, 0.38, color=colour, label=rival
            )
            axis.bar_label(bars, fmt="%.2f", padding=-24, fontsize=8, color="black" if n else "white")
        axis.axvline(1, color="black", linestyle="--", linewidth=1, label="the link: one large copy")
        axis.set(title=title, xlabel="share of the link's rate", yticks=range(len(cases)), yticklabels=list(cases))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
