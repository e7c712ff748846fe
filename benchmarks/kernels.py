"""The bytes that a step's kernels move for each image, apart from matrix products and attention.

A whole step is compiled for sm_90 and run on the mock H100, so it needs no GPU. It is the step of
one GPU with an eighth of the recipe's batch: accumulation, clipping, the optimizer and a teacher's
update are all in it. Generated kernels count as Inductor says. Any other operation reads its inputs
once and writes its outputs once. The peers are in kernel_peers.py.
"""

import sys
from collections import Counter

import harness
from kernel_peers import measure_peer

from tests.mock_gpu.process import mock_h100
from tests.mock_gpu.steps import Measured, measure_recipe
from vitscale.config.recipes import load_recipe

RECIPES = ["l16_i21k", "l16_deit3_i21k", "l16_mae", "l16_dino"]
GPUS, BUDGET = 8, 0.85
MEGABYTES, LAUNCHES = "MB moved an image", "launches an image"


def figures(step: Measured) -> dict[str, float]:
    activity = step.activity
    return {
        MEGABYTES: activity.bytes / 1e6 / step.images,
        LAUNCHES: activity.launches / step.images,
    }


def list_kernels(title: str, step: Measured, most: int) -> None:
    """Each with the first line of generated code that launches it, or with its tensors."""
    moved, calls, places = Counter[object](), Counter[object](), {}
    for kernel, count in step.activity.kernels.items():
        if not kernel.is_product:
            key = kernel.name, kernel.where.partition(":")[0]
            moved[key] += count * kernel.bytes
            calls[key] += count
            places.setdefault(key, f"{kernel.name}  {kernel.where}")
    print(f"\n{title}\nMB an image  calls a step", file=sys.stderr)
    for key, size in moved.most_common(most):
        print(f"{size / 1e6 / step.images:>11.2f}{calls[key]:>14}  {places[key]}", file=sys.stderr)


def check_alike(recipe: str, ours: Measured, peer: Measured) -> None:
    if ours.parameters != peer.parameters:
        sys.exit(f"{recipe} trains {ours.parameters:,} values, and its peer {peer.parameters:,}.")


if __name__ == "__main__":
    parser = harness.parser(__doc__, reads_images=False)
    parser.add_argument("--recipes", nargs="+", default=RECIPES, metavar="RECIPE")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for both sides")
    parser.add_argument("--no-peer", action="store_true", help="measure vitscale alone")
    parser.add_argument("--list", type=int, metavar="N", help="list the N kernels that move most")
    parser.add_argument("--cubins", action="store_true", help="go on to our kernels' machine code")
    options = parser.parse_args()

    rows = []
    with mock_h100() as on_h100:
        for recipe in options.recipes:
            share = load_recipe(recipe, options.set).train.batch_size // GPUS
            words = [recipe, *options.set, f"train.batch_size={share}"]
            steps = {"ours": on_h100(measure_recipe, *words, watched=0, cubins=options.cubins)}
            if not options.no_peer:
                steps["peer"] = on_h100(measure_peer, *words, watched=0)
                check_alike(recipe, *steps.values())
            for name, ours in figures(steps["ours"]).items():
                peer = figures(steps["peer"])[name] if "peer" in steps else float("nan")
                rows.append(harness.limit_row(f"{recipe}: {name}", ours, peer))
            for side, step in steps.items() if options.list else ():
                list_kernels(f"{recipe}, {side}", step, options.list)
    harness.show(rows, options.json)
    over = [row for row in rows if MEGABYTES in row["name"] and row["ours"] > BUDGET * row["peer"]]
    if over:
        sys.exit(f"More than {BUDGET} times the peer's: {'; '.join(row['name'] for row in over)}")
