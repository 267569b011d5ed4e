"""Draws races as a chart, with a row for each. The arguments name them, in order.

python benchmarks/chart.py qwen3 gemma3 < races.txt > docs/race.svg
"""

import json
import sys
from html import escape

TITLES = {
    "prefill": "Prefill",
    "decode-1": "Decode, 1 stream",
    "decode-8": "Decode, 8 streams",
    "long": "Long",
}
LEFT, TOP, ROW, BAR, COLUMN = 130, 58, 22, 125, 170


def main() -> None:
    lines = [json.loads(line) for line in sys.stdin if line.startswith("{")]
    races = {
        name: {key.split()[-1]: ratio for key, ratio in line.items()}
        for name, line in zip(sys.argv[1:], lines, strict=True)
    }
    scale, bottom = BAR / max(max(race.values()) for race in races.values()), TOP + ROW * len(races)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + 4 * COLUMN}" height="{bottom + 10}"')
    print(' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>')
    print(f'<text x="{LEFT}" y="22" font-weight="bold">Speed as a multiple of llama.cpp\'s (dashed)</text>')
    for row, name in enumerate(races):
        print(f'<text x="{LEFT - 8}" y="{TOP + ROW * row + 13}" text-anchor="end">{escape(name)}</text>')
    for column, (workload, title) in enumerate(TITLES.items()):
        x = LEFT + COLUMN * column
        print(f'<text x="{x}" y="{TOP - 10}">{title}</text>')
        for row, race in enumerate(races.values()):
            y, length = TOP + ROW * row, round(race[workload] * scale)
            print(f'<rect x="{x}" y="{y}" width="{length}" height="{ROW - 5}" fill="#5b8fc9"/>')
            print(f'<text x="{x + length + 5}" y="{y + 13}">{race[workload]:.1f}</text>')
        print(f'<path d="M{x + round(scale)} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="4 3"/>')
    print("</svg>")


if __name__ == "__main__":
    main()
