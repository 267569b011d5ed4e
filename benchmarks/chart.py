"""Draws the race's last line as a chart.

python benchmarks/race.py --weights bf16 q8 q4 | python benchmarks/chart.py > docs/race.svg
"""

import json
import sys

COLOURS = {"bf16": "#3b6ea5", "q8": "#4f9d69", "q4": "#c9803a"}
LEFT, TOP, ROW, WIDTH = 120, 36, 20, 440


def main() -> None:
    ratios = json.loads(sys.stdin.read().splitlines()[-1])
    scale, bottom = WIDTH / max(ratios.values()), TOP + ROW * len(ratios)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" height="{bottom + 26}"')
    print(' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>')
    print(f'<text x="{LEFT}" y="22" font-weight="bold">Speed as a multiple of llama.cpp\'s</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, length, colour = TOP + ROW * row, round(ratio * scale), COLOURS[name.split()[0]]
        print(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>')
        print(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 4}" fill="{colour}"/>')
        print(f'<text x="{LEFT + length + 6}" y="{y + 13}">{ratio:.2f}</text>')
    x = LEFT + round(scale)
    print(f'<path d="M{x} {TOP - 4}V{bottom + 4}" stroke="black" stroke-dasharray="4 3"/>')
    print(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">llama.cpp</text></svg>')


if __name__ == "__main__":
    main()
