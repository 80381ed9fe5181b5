"""The figures, keyed by (figure, tools, case, library), as Markdown tables and as a chart."""

from benchmarks.peers.libraries import LIBRARIES, PEERS, SEARCHING, STRIPPED

FAST = "toolaware fast"
# By figure: its title, the factor to its unit, and its decimals.
UNITS = {
    "calls": ("Model calls per turn", 1, 0),
    "cpu": ("CPU per streamed turn, ms", 1e3, 1),
    "cpu unstreamed": ("CPU per unstreamed turn, ms", 1e3, 1),
    "bytes": ("Request kB per turn", 1e-3, 1),
    "first word": ("Time to the first word, ms", 1e3, 0),
    "first turn": ("New process to end of first turn, s", 1, 2),
    "resident": ("Resident MB after it", 1e-6, 0),
    "stall": ("Longest event-loop stall, ms", 1e3, 0),
    "stall less gc": ("The same, less garbage collection, ms", 1e3, 0),
    "seconds": ("Seconds for the whole burst", 1, 1),
    "failed": ("Turns of the burst that failed", 1, 0),
}
COLOURS = {FAST: "#0b62c4", "toolaware full": "#8db8e8", "bare SDK": "#d0d4d9"}


def _shown(figure, value):
    _, factor, decimals = UNITS[figure]
    return f"{value * factor:,.{decimals}f}"


def tables(figures):
    parts = []
    for group, rivals in (LIBRARIES, PEERS), ((FAST, *SEARCHING), SEARCHING):
        for figure, (title, _, _) in UNITS.items():
            rows = []
            for tools, case in [key[1:3] for key in figures if key[0] == figure and key[3] == [*rivals][-1]]:
                values = {name: figures[figure, tools, case, name] for name in group}
                best = min(values[name] for name in rivals)
                ratio = f"{values[FAST] / best:.3f}" if best else ""
                rows.append([f"{tools:,}", case, *(_shown(figure, v) for v in values.values()), ratio])
            if rows:
                head = ["tools", "case", *group, "fast / best peer"]
                lines = (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
                parts.append("\n".join((title, "", *lines)))
    for (figure, tools, case, name), value in figures.items():
        if name in STRIPPED and figure.startswith("cpu"):
            best = min(figures[figure, tools, case, peer] for peer in PEERS)
            parts.append(f"{UNITS[figure][0]}, {case}: {name} takes {value / best:.3f} of the best peer's")
    return "\n\n".join(parts)


def chart(figures):
    most = max(tools for _, tools, _, _ in figures)
    panels = (
        ("cpu", 1, "one tool", "one-tool turn, 1 tool registered"),
        ("cpu", most, "one tool", f"one-tool turn, {most:,} tools registered"),
        ("bytes", 100, "one tool", "one-tool turn, 100 tools registered"),
        ("first word", 1, "chain of three", "chain of three, 500 ms a model call"),
        ("first turn", 1, "one tool", "1 tool registered"),
        ("stall", 1, "burst", "all turns of a burst started at once"),
    )
    shapes = []
    for index, (figure, tools, case, note) in enumerate(panels):
        left, top = 20 + index % 3 * 320, 30 + index // 3 * 190
        values = {name: figures[figure, tools, case, name] for name in LIBRARIES}
        shapes.append(
            f'<text x="{left}" y="{top}" font-size="14" font-weight="bold">{UNITS[figure][0]}</text>'
        )
        shapes.append(f'<text x="{left}" y="{top + 17}" fill="#59636e">{note}</text>')
        for row, (name, value) in enumerate(values.items()):
            y, width = top + 30 + row * 21, max(1, 145 * value / max(values.values()))
            colour = COLOURS.get(name, "#8c959f")
            shapes += (
                f'<text x="{left}" y="{y + 12}">{name}</text>',
                f'<rect x="{left + 95}" y="{y}" width="{width:.1f}" height="15" fill="{colour}"/>',
                f'<text x="{left + 100 + width:.1f}" y="{y + 12}">{_shown(figure, value)}</text>',
            )
    return "\n".join(
        (
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 980 420" font-family="sans-serif" font-size="12">',
            "<title>toolaware beside three agent libraries and the bare SDK</title>",
            '<rect width="980" height="420" fill="white"/>',
            *shapes,
            '<text x="20" y="405" fill="#59636e">Shorter is better. The model is scripted. The peers run without '
            "their optional tool search.</text>",
            "</svg>\n",
        )
    )
