"""Render the README's chart from the ratios in docs/performance.md."""

import re

PANELS = {
    "Arrow batches": "Read batches, vs tf.data",
    "Shuffled epoch": "Shuffled epoch, vs tf.data",
    "Writing an Arrow table": "Write a table, vs tfx-bsl",
}
PANEL_WIDTH, LABEL_WIDTH, ROW_HEIGHT, TOP_MARGIN = 290, 85, 24, 56


def parse_ratios(page: str, title: str) -> dict[str, float]:
    """Return the ratio for each workload, from the page's row for `title`."""
    header = re.search(r"^\| Job \| Peer \|(.*)\|$", page, re.MULTILINE)[1]
    row = re.search(rf"^\| {title} \|.*", page, re.MULTILINE)[0]
    workloads = [name.strip() for name in header.split("|")]
    return dict(zip(workloads, map(float, re.findall(r"\(([\d.]+)x\)", row)), strict=True))


def render_chart(page: str) -> str:
    panels = {caption: parse_ratios(page, title) for title, caption in PANELS.items()}
    scale = (PANEL_WIDTH - LABEL_WIDTH - 50) / max(ratio for panel in panels.values() for ratio in panel.values())
    bottom = TOP_MARGIN + ROW_HEIGHT * max(map(len, panels.values()))
    elements = [
        '<text x="12" y="20" fill="#555">Records per second relative to the tuned peer (dashed), checksums on</text>'
    ]
    for panel_index, (caption, panel) in enumerate(panels.items()):
        left = 12 + panel_index * PANEL_WIDTH
        elements.append(f'<text x="{left}" y="{TOP_MARGIN - 10}" font-weight="bold">{caption}</text>')
        for row, (name, ratio) in enumerate(panel.items()):
            y, end = TOP_MARGIN + row * ROW_HEIGHT, left + LABEL_WIDTH + ratio * scale
            elements.append(f'<text x="{left}" y="{y + 14}">{name}</text>')
            elements.append(
                f'<rect x="{left + LABEL_WIDTH}" y="{y}" width="{ratio * scale:.1f}" height="18" fill="#2f6fdb"/>'
            )
            elements.append(f'<text x="{end + 5:.1f}" y="{y + 14}">{ratio:.1f}x</text>')
        peer_x = left + LABEL_WIDTH + scale
        elements.append(f'<path d="M{peer_x:.1f} {TOP_MARGIN - 3}V{bottom - 3}" stroke="#222" stroke-dasharray="3 2"/>')
    size = f'width="{PANEL_WIDTH * len(panels)}" height="{bottom + 6}"'
    svg_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([svg_tag, f'<rect {size} fill="white"/>', *elements, "</svg>\n"])
