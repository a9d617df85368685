"""A Maia 300 rack against a Maia 200 rack. docs/guides/rack-study.md explains the tables.

python workloads/serving/racks.py [chat] [agents]
"""

import sys
from pathlib import Path

import maiaray

RACKS = {"maia200": (48, 64_000), "maia300": (96, 167_000)}
"""Chips, and the rack's rated watts: reported for the first, and published for the second."""
FORMATS = {"maia200": ("bf16", "fp8", "mxfp4"), "maia300": ("fp8", "mxfp4")}
PAIRS = (("fp8", "fp8"), ("mxfp4", "mxfp4"), ("fp8", "mxfp4"), ("bf16", "mxfp4"))
TIMES_PER_TOKEN = {"chat": ("25ms", "8ms"), "agents": ("25ms",)}


def best_of(traffic, tpot, system, formats):
    given = {"system": system, "chips": RACKS[system][0], "formats": formats}
    workload = Path(__file__).with_name(f"{traffic}.yaml")
    return maiaray.run(workload, given | {"tpot": tpot}, progress=sys.stderr.isatty()).best


def main(traffics):
    print("| Traffic | Per token | Rack | Formats | Rate | Tokens/J | Deployment |")
    ratios = []
    for traffic in traffics:
        for tpot in TIMES_PER_TOKEN[traffic]:
            found = {}
            for system, names in FORMATS.items():
                for name in names:
                    found[system, name] = best = best_of(traffic, tpot, system, name)
                    figures = "none holds"
                    if best:
                        layout = best.deployment.partition(" --weights")[0]
                        figures = f"{best.rate:g} | {best.tokens_per_s_per_watt:.2f} | `{layout}`"
                    print(f"| {traffic} | {tpot} | {system} | {name} | {figures} |", flush=True)
            for older, newer in PAIRS:
                old, new = found["maia200", older], found["maia300", newer]
                if old and new:
                    tokens = new.rate / old.rate
                    by_chips = new.tokens_per_s_per_watt / old.tokens_per_s_per_watt
                    by_rating = tokens * RACKS["maia200"][1] / RACKS["maia300"][1]
                    figures = " | ".join(f"{each:.1f}" for each in (tokens, by_rating, by_chips))
                    ratios.append(f"| {traffic} | {tpot} | {older} | {newer} | {figures} |")
    print("\n| Traffic | Per token | Maia 200 | Maia 300 | Tokens | Per rated watt | Per joule |")
    print(*ratios, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or TIMES_PER_TOKEN)
