"""Starts Baton beside a peer that already serves the same model, and runs `baton bench` on the two in turn.

It ends with the table of docs/reference/performance.md, from which the README takes its figures.

python -m bench.peer PEER_URL [--model MODEL] [--runs 3] [--short] [--workloads ...]
    [--chart FILE.svg] [flags for Baton]
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from baton_cli.bench.load import WORKLOADS
from bench.processor import processor_name
from tests.support.checkpoints import SMOL
from tests.support.stack import BATON, Stack

BAR_WIDTH, LEFT, ROW_HEIGHT = 400, 70, 52


def chart(rates, peer):
    """An SVG with a pair of bars for each workload. `rates` has (Baton's, the peer's) tokens a second by name."""
    longest = max(max(pair) for pair in rates.values())
    parts = [f'<text x="{LEFT}" y="16" font-weight="bold">Output tokens a second</text>']
    for row, (name, (ours, theirs)) in enumerate(rates.items()):
        top = 30 + row * ROW_HEIGHT
        parts.append(f'<text x="{LEFT - 10}" y="{top + 24}" text-anchor="end">{name}</text>')
        labels = f"Baton {ours:.0f} ({ours / theirs:.1f}×)", f"{peer} {theirs:.0f}"
        for y, rate, colour, label in zip((top, top + 20), (ours, theirs), ("#3b7dd8", "#9aa3ad"), labels, strict=True):
            width = round(BAR_WIDTH * rate / longest)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="18" rx="2" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 6}" y="{y + 14}">{label}</text>')
    size = f'width="{LEFT + BAR_WIDTH + 140}" height="{30 + len(rates) * ROW_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#768390">'
    return "\n".join([opening, *parts, "</svg>\n"])


def table(results, peer):
    """In Markdown. `results` has (Baton's, the peer's) entry from `baton bench --json` by the workload's name."""
    lines = [f"| Workload | Baton | {peer} | Ratio | Longest gap, ms: Baton | {peer} |", "|---" * 6 + "|"]
    for name, (ours, theirs) in results.items():
        rate, other = ours["tokens_per_s"], theirs["tokens_per_s"]
        gaps = f"{ours['gap_max_ms']:,.0f} | {theirs['gap_max_ms']:,.0f}"
        lines.append(f"| `{name}` | {rate:.1f} | {other:.1f} | **{rate / other:.2f}** | {gaps} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_url")
    parser.add_argument("--peer-name", default="llama.cpp")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--runs", default="3")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS))
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--chart", type=Path)
    options, flags = parser.parse_known_args()
    with Stack(options.model, "--log-level", "error", *flags) as stack, tempfile.NamedTemporaryFile() as output:
        load = ["--runs", options.runs, "--workloads", *options.workloads, "--json", output.name]
        load += ["--short"] if options.short else []
        subprocess.run([*BATON, "bench", stack.url, options.peer_url, *load], check=True)
        entries = json.loads(Path(output.name).read_text())
    results = {name: [entry for entry in entries if entry["workload"] == name] for name in options.workloads}
    print(f"Output tokens a second on {processor_name()}:\n\n{table(results, options.peer_name)}")
    if options.chart:
        rates = {name: [entry["tokens_per_s"] for entry in pair] for name, pair in results.items()}
        options.chart.write_text(chart(rates, options.peer_name))


if __name__ == "__main__":
    main()
