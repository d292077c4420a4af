"""The speeds that the Triton kernels aim at, for Llama-3.1-8B's shape on an H100."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from helpers.bench.contenders import BASELINE
from helpers.bench.gpu.contenders import DENSE, GPTQ, NF4, TRITON_OPS, W8
from helpers.bench.gpu.workload import MODELS, Workload


class Aim(NamedTuple):
    contender: str
    many_rows: bool
    peer: str | None
    """With no peer, the target is a share of the measured bandwidth."""
    target: float

    def show(self, value: float) -> str:
        return f"{value:.2f}x {self.peer}" if self.peer else f"{value:.1%} of the bandwidth"


AIMS = (
    Aim(DENSE, False, None, 0.8),
    Aim(DENSE, False, BASELINE, 4),
    Aim(W8, False, DENSE, 1.6),
    Aim(GPTQ, False, DENSE, 2.3),
    Aim(NF4, False, DENSE, 2.3),
    Aim(DENSE, True, None, 0.7),
)


def judge(rows: Sequence[dict[str, Any]], workload: Workload, device_name: str) -> list[dict[str, str]]:
    """Set each aim beside its figure. `rows` is what `report.compare` made of the section's figures."""
    by_name = {(row["contender"], row["quantity"]): row for row in rows}
    verdicts = []
    for aim in AIMS:
        quantity = workload.title(workload.many_rows if aim.many_rows else 1)
        row = by_name.get((aim.contender, quantity), {"ratios": {}})
        found = row["ratios"].get(aim.peer) if aim.peer else row.get("share_of_limit")
        compared = [row, by_name.get((aim.peer, quantity), {})]
        other_ops = {each["ops"] for each in compared if each.get("ops")} - {TRITON_OPS}
        if found is None:
            verdict = "not measured"
        elif other_ops:
            verdict = f"FELL BACK to {', '.join(other_ops)}"
        elif workload.model != MODELS[0] or "H100" not in device_name:
            verdict = "no verdict on this device"
        else:
            verdict = "met" if found >= aim.target else "missed"
        shown = "" if found is None else aim.show(found)
        name = f"{aim.contender}, {quantity}"
        verdicts.append({"figure": name, "found": shown, "aim": aim.show(aim.target), "verdict": verdict})
    return verdicts
