"""Draws leads as a bar chart in SVG."""

import math
from xml.sax.saxutils import escape

WIDTH, LEFT, RIGHT, TOP, BAR, ROW = 720, 110, 50, 64, 13, 36
SERIES = {True: ("training", "#1f5fa8"), False: ("inference", "#e08a1e")}


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x, y, length, colour):
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>'


def draw_leads(title, leads):
    """`leads` maps a network's name and whether it trains to how many times faster Briki is."""
    networks = list(dict.fromkeys(network for network, _ in leads))
    most, bottom = math.ceil(max(leads.values())), TOP + ROW * len(networks)
    unit = (WIDTH - LEFT - RIGHT) / most
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(WIDTH / 2, 22, title, "middle")]
    for tick in range(most + 1):
        x, colour = LEFT + tick * unit, "#333" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.1f} {TOP - 6}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x, bottom + 16, "best peer" if tick == 1 else f"{tick}x", "middle"))
    for place, (training, (label, colour)) in enumerate(SERIES.items()):
        parts += [bar(LEFT + 100 * place, 36, BAR, colour), text(LEFT + 100 * place + BAR + 5, 47, label)]
        for row, network in enumerate(networks):
            if lead := leads.get((network, training)):
                y = TOP + row * ROW + place * (BAR + 1)
                parts += [bar(LEFT, y, lead * unit, colour), text(LEFT + lead * unit + 4, y + 11, f"{lead:.2f}")]
    parts += [text(LEFT - 8, TOP + row * ROW + BAR + 4, network, "end") for row, network in enumerate(networks)]
    frame = f'viewBox="0 0 {WIDTH} {bottom + 28}" width="{WIDTH}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>", ""])
