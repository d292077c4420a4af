"""Everything that decides a job's answers, in a form that can be compared with another run's."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from helpers.decoding.sampling import Sampling
from helpers.jobs.fingerprints import fingerprint, tokenizer_fingerprint
from helpers.loader import load
from helpers.loading.adapters import is_adapter
from helpers.loading.checkpoint import Checkpoint
from helpers.loading.devices import dtype_name, pick_device, pick_dtype, pick_fast_device
from helpers.loading.names import as_name
from helpers.options import Options
from helpers.text.templates import Template


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `load` and `generate`, except the device and the batch size, which may change between runs."""

    model: str
    revision: str | None
    tokenizer: str | None = None
    quant: str | None
    adapter: str | None
    dtype: str | None
    fast: bool
    draft: str | None
    template: str | None
    max_new_tokens: int
    sampling: Sampling
    stop: list[str]
    stop_ids: list[int]
    seed: int | None

    def load(self, device: str | None) -> Options:
        """Load the model, and return the options of its requests."""
        load_model = partial(load, device=device, dtype=self.dtype, fast=self.fast, tokenizer=self.tokenizer)
        lm = load_model(self.model, self.quant, self.adapter, revision=self.revision)
        draft: Any = self.draft
        if draft not in (None, "lookup"):
            draft = load_model(draft)
        template = Template(lm.tokenizer, self.template)
        return Options(lm.backend, template, self.stop, self.stop_ids, draft, **asdict(self.sampling))

    def describe(self, device: str | None) -> dict[str, Any]:
        """Name models by their contents, and resolve the defaults. These names are stored with the job."""
        chosen = pick_fast_device(device, self.dtype) if self.fast else pick_device(device)
        described = asdict(self)
        described |= described.pop("sampling")
        del described["revision"]  # The model's fingerprint holds the commit, whichever branch or tag named it.
        described |= {
            "model": fingerprint(self.model, self.revision),
            "tokenizer": self.tokenizer and tokenizer_fingerprint(self.tokenizer),
            "adapter": self.adapter and fingerprint(self.adapter),
            "draft": self.draft if self.draft in (None, "lookup") else fingerprint(str(self.draft)),
            "device": chosen.type,  # A seed gives other random numbers on each kind of device.
            "dtype": dtype_name(pick_dtype(self.dtype, chosen)),
            "stop": sorted(set(self.stop)),
            "stop_ids": sorted(set(self.stop_ids)),
        }
        return described | self._base()

    def _base(self) -> dict[str, str]:
        """If the model is an adapter, also describe its base, which could change while the adapter stays the same."""
        name = as_name(self.model)
        if not is_adapter(name, self.revision):
            return {}
        return {"base": fingerprint(Checkpoint.find(name, revision=self.revision).name)}
