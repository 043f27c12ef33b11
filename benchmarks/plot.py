"""Draws docs/speed.svg from the speed-ups in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LABELS, SCALE, ROW, TOP = 250, 130, 20, 50  # in pixels: SCALE is for a speed-up of 1
ROW_PATTERN = re.compile(
    r"^\|([^|]*)\| `(\w+)` \|.*\*\*([\d.]+)\*\* \(([\d.]+) to ([\d.]+)\)", re.M
)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    rows = ROW_PATTERN.findall(page.split("\n## ")[1])
    shapes, y = [text(10, 22, "Shoal's speed-up over the faster of llama.cpp and OpenVINO")], TOP
    for model, workload, *figures in rows:
        median, least, most = (LABELS + SCALE * float(each) for each in figures)
        if model.strip():
            y += ROW // 2
            shapes.append(text(10, y, f"{model.strip()} bits"))
        shapes += [
            text(LABELS - 8, y, workload, "end"),
            f'<rect x="{LABELS}" y="{y - 12}" width="{median - LABELS:.0f}" height="15" '
            'fill="#6aa5d8"/>',
            f'<path d="M{least:.0f} {y - 4.5}H{most:.0f}" stroke="#123"/>',
            text(most + 6, y, figures[0]),
        ]
        y += ROW
    level, width = LABELS + SCALE, LABELS + SCALE * max(float(row[-1]) for row in rows) + 50
    shapes.append(f'<path d="M{level} {TOP - 8}V{y - 10}" stroke="#123" stroke-dasharray="3"/>')
    shapes.append(text(level, y + 6, "equal speed", "middle"))
    frame = f'width="{width:.0f}" height="{y + 18}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>']
    lines += ['<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"]
    (DOCS / "speed.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
