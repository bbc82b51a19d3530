"""Draws the README's chart from kv_beside.py's figures. Needs matplotlib."""

from pathlib import Path

RIVALS = {"page_major": ("Longshore, page_major", "#1f6fb2"), "SGLang page_first": ("SGLang, page_first", "#b0b7bf")}


def draw(panels: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """`panels` holds each rival's figure, by title and case. 1 is the link's rate, or the model's time alone."""
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 10})
    figure, axes = pyplot.subplots(1, len(panels), figsize=(10, 4), sharey=True, layout="constrained")
    for axis, (title, cases) in zip(axes, panels.items(), strict=True):
        for n, (rival, (label, colour)) in enumerate(RIVALS.items()):
            values = [rivals.get(rival, 0) for rivals in cases.values()]
            bars = axis.barh(
                [row + 0.4 * n - 0.2 for row in range(len(cases))], values, 0.38, color=colour, label=label
            )
            axis.bar_label(bars, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
        axis.axvline(1, color="black", linestyle="--", linewidth=1)
        axis.set(xlabel=title, yticks=range(len(cases)), yticklabels=list(cases))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    labels = axes[0].get_legend_handles_labels()
    figure.legend(*labels, loc="outside upper center", ncols=2, frameon=False, title="A load beside transformer layers")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
