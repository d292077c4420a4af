"""The findings of `diagnose` and `decodelab doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "note", "fault"]
    """A note is worth knowing, but is not a fault."""
    subject: str
    message: str


@dataclass(frozen=True, repr=False)
class Report:
    findings: tuple[Finding, ...]
    first_bad_layer: str | None = None
    kl: float | None = None
    """The mean KL divergence from the reference, in nats per token. It is None if there was no reference."""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "fault"]

    @property
    def ok(self) -> bool:
        return not self.faults

    def __repr__(self) -> str:
        width = max((len(finding.subject) for finding in self.findings), default=0)
        lines = [f"{found.status:<5}  {found.subject:<{width}}  {found.message}" for found in self.findings]
        count = len(self.faults)
        return "\n".join([*lines, f"{count or 'No'} fault{'' if count == 1 else 's'} found."])
