"""`model.write` against the bare backbone's forward pass without logits; then time and memory on long documents."""

from functools import partial

import torch
from common import deltamem, parser, peak_bytes, race, random_backbone, random_ids, seconds

options = parser(__doc__)
options.add_argument("--lengths", type=int, nargs="*", default=[1024, 8192])
options.add_argument("--long", type=int, nargs="*", default=[8192, 81920], help="lengths for the default adapter alone")
arguments = options.parse_args()
backbone = random_backbone(arguments)
default = deltamem(backbone)
writers = {
    "bare": partial(backbone.model.base_model, use_cache=False),
    "paper": deltamem(backbone, recall_head=False).write,
    "default": default.write,
}
torch.set_grad_enabled(False)
for write in writers.values():
    write(random_ids(backbone, 600))

for length in arguments.lengths:
    times = race(
        {name: partial(write, random_ids(backbone, length)) for name, write in writers.items()}, arguments.repeats
    )
    ratios = ", ".join(f"{name} {times[name] / times['bare']:.2f}×" for name in ("paper", "default"))
    print(f"{length:>6} tokens: bare {times['bare']:.3f} s, {ratios}", flush=True)

for length in arguments.long:
    run, taken = partial(default.write, random_ids(backbone, length)), []
    peak = peak_bytes(lambda: taken.append(seconds(run)))  # noqa: B023
    print(f"{length:>6} tokens: {taken[0] / length * 1e6:.0f} ms per 1,000, peak {peak / 1e6:.0f} MB", flush=True)
