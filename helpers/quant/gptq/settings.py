"""The settings in a GPTQ checkpoint's config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from helpers.errors import UsageError


@dataclass(frozen=True)
class Settings:
    bits: int
    group_size: int = -1
    """How many inputs share a scale. -1 means all of them."""
    act_order: bool = False
    sym: bool = False
    less_one: bool = True
    """Whether each zero point is stored minus 1. That is so in the format "gptq" (v1), and not in "gptq_v2"."""
    dynamic: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    """gptqmodel's overrides: from a pattern of layer names to the settings that differ in those layers."""

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (2, 3, 4, 8):
            raise UsageError(f"bits is {self.bits!r}; GPTQ has 2, 3, 4 or 8.")
        if type(self.group_size) is not int or (self.group_size < 1 and self.group_size != -1):
            raise UsageError(f"group_size is {self.group_size!r}; use a whole number from 1 up, or -1 for one group.")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        method = str(config.get("quant_method", "gptq")).lower()
        layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if config.get("is_marlin_format"):
            layout = "marlin"
        if method != "gptq" or layout not in ("gptq", "gptq_v2"):
            kind = method if method != "gptq" else layout
            kind = {"marlin": "Marlin"}.get(kind, kind)
            raise UsageError(f"its weights are in the {kind} layout; use the model's plain GPTQ release instead.")
        if config.get("pack_dtype", "int32") != "int32":
            raise UsageError(f"its weights are packed into {config['pack_dtype']}; use a release packed into int32.")
        # Static groups are formed before the inputs are reordered, so their g_idx is in input order.
        has_static_groups = config.get("static_groups") or (config.get("meta") or {}).get("static_groups")
        return cls(
            bits=config.get("bits", "missing"),
            group_size=config.get("group_size", -1),
            act_order=bool(config.get("desc_act")) and not has_static_groups,
            sym=bool(config.get("sym")),
            less_one=layout == "gptq",
            dynamic=config.get("dynamic") or {},
        )

    def to_config(self) -> dict[str, Any]:
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if self.less_one else "gptq_v2",
            "bits": self.bits,
            "group_size": self.group_size,
            "desc_act": self.act_order,
            "sym": self.sym,
        }

    def of_layer(self, name: str) -> Self:
        """The settings of one layer, with the first override that matches its name."""
        for pattern, overrides in self.dynamic.items():
            if re.match(pattern.removeprefix("+:"), name):
                return self.from_config(self.to_config() | dict(overrides))
        return self.from_config(self.to_config())

    def inputs_per_group(self, inputs: int) -> int:
        return inputs if self.group_size == -1 else self.group_size
