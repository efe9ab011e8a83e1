"""Times hcsoinn against baselines that need no other project's code, and prints Markdown tables."""

import logging
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.commands import commands, startup
from benchmarks.growth import growth
from benchmarks.head import building, scale, scoring, teaching
from benchmarks.loading import loading
from benchmarks.network import network
from benchmarks.shipping import shipping
from benchmarks.throughput import throughput
from benchmarks.timing import Bench

from hcsoinn.backbone.names import IN1K
from hcsoinn.utils.config.arguments import Parser, positive
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.report.log import log

PARTS = {
    part.__name__: part
    for part in (building, scoring, teaching, scale, loading, network, throughput, startup, commands, shipping, growth)
}


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--repeats", type=positive, default=3, help="each figure is the best of this many")
    parser.add_argument("--backbone", default=IN1K, metavar="NAME", help="a ViT of timm's (default: ViT-B/16)")
    parser.add_argument("--weights", metavar="FILE", help="a local file of its weights")
    parser.add_argument("--quick", action="store_true", help="the smallest size of each case only")
    parser.add_device_option()
    args = parser.parse_args()
    bench = Bench(Machine.choose(None, args.device), args.repeats, args.backbone, args.weights, args.quick)
    log.setLevel(logging.WARNING)
    print(*(f"{key} {value}" for key, value in bench.machine.describe().items()), sep=", ")
    for name in args.only:
        print(f"\n{PARTS[name](bench).markdown()}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        print("error:", error, file=sys.stderr)
        sys.exit(2)
