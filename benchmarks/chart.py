"""Draws the README's chart from the tables in the manual, so that the two cannot disagree."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
RUNS = [
    "Optax, float32",
    "Optax, bfloat16",
    "ours, low-memory",
    "ours, fused",
]


def read_column(page, heading):
    """Returns each run's first value in a column ``heading`` of the tables in ``page``."""
    cells, index = {}, None
    for line in (DOCS / page).read_text("utf-8").splitlines():
        row = [cell.strip() for cell in line.split("|")[1:-1]]
        if not row or heading in row:
            index = row.index(heading) if row else None
        elif index is not None:
            cells.setdefault(row[0], row[index])
    return [float(cells[run].removesuffix("%")) for run in RUNS]


def main():
    figure = Figure(figsize=(9.5, 2.6), layout="constrained")
    memory, learning = figure.subplots(1, 2, sharey=True)
    colors = ["C0" if run.startswith("ours") else "darkgray" for run in RUNS]
    panels = [
        (memory, read_column("performance.md", "peak"), " %.1f"),
        (learning, read_column("precision.md", "reduction"), " %.0f%%"),
    ]
    for axes, values, form in panels:
        axes.bar_label(axes.barh(RUNS, values, color=colors), fmt=form)
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    memory.invert_yaxis()
    memory.set(
        title="Peak memory of a whole step", xlabel="bytes a parameter, compiled for an H100"
    )
    learning.set(
        title="Reduction in held-out loss", xlabel="relative to float32, fine-tuning SmolLM2"
    )
    figure.savefig(DOCS / "memory.png", dpi=100)


if __name__ == "__main__":
    main()
