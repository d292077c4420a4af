"""The report: one Markdown file, which is written again after each part."""

import io
import platform
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from importlib import metadata

import torch
from rich.console import Console

from helpers.bench import display, machine
from helpers.bench.report import add_gpu_section
from helpers.bench.timing import Figure
from helpers.errors import UsageError
from tests.gpu.benchmark import workload_on

REHEARSAL = "REHEARSAL ON A CPU"


class Report:
    def __init__(self, path, device, parts):
        self.path, self.device = path, device
        self.is_rehearsal = device.type != "cuda"
        self.machine = describe(device)
        self.records = dict.fromkeys(part.name for part in parts)
        """Each part's records, or None until the part has ended."""

    def all_records(self):
        return [record for records in self.records.values() for record in records or []]

    def failures(self):
        return [record for record in self.all_records() if record.is_failure]

    def summary(self):
        lines = [f"- {name}: {tally(records) if records else 'not finished'}" for name, records in self.records.items()]
        return "\n".join(lines)

    def write(self, seconds):
        title = f"{REHEARSAL}: no figure here says anything about a GPU" if self.is_rehearsal else "The GPU run"
        blocks = [f"# {title}", f"After {seconds:.0f} seconds, there are {len(self.failures())} failures."]
        blocks += [self.summary(), "## Machine", "\n".join(f"- {key}: {value}" for key, value in self.machine.items())]
        blocks += ["## Figures", fenced(self.tables()), "## Tests", "\n".join(map(outcome_line, self.all_records()))]
        for record in self.failures():
            if record.details:
                blocks += [f"### {record.outcome}: `{record.name}`", fenced(record.details)]
        self.path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")

    def tables(self):
        """Show the figures as `decodelab bench --only gpu` does."""
        try:
            workload = workload_on(self.device)
        except UsageError as error:
            return str(error)
        saved = [fields for record in self.all_records() for fields in record.figures]
        figures = [Figure(**{key: value for key, value in fields.items() if key != "median"}) for fields in saved]
        results = {"model": workload.model, "machine": {"device": self.machine["device"]}, "sections": {}}
        add_gpu_section(results, figures, workload)
        if self.is_rehearsal:  # Every line is marked, since a line may be quoted alone.
            for row in results["sections"]["gpu"]:
                row["unit"] += f" ({REHEARSAL})"
            for aim in results["gpu"]["aims"]:
                aim["verdict"] += f" ({REHEARSAL})"
        text = io.StringIO()
        display.show(results, Console(file=text, width=240, markup=False, highlight=False, color_system=None))
        return text.getvalue()


def describe(device):
    found = machine.describe(device) | {"python": platform.python_version(), "system": platform.platform()}
    for package in ("triton", "peft", "pytest"):
        found[package] = "not installed"
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found["card"] = f"sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors"
        found["memory"] = f"{card.total_memory / 1e9:.0f} GB"
        found["CUDA"] = torch.version.cuda
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.used,power.limit", "--format=csv,noheader"]
        with suppress(subprocess.SubprocessError):
            found["name, driver, memory in use, power limit"] = subprocess.check_output(query, text=True, timeout=10)
    return found


def tally(records):
    counts = Counter(record.outcome for record in records)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def outcome_line(record):
    line = f"- {record.outcome}: `{record.name}`"
    if record.outcome == "skipped":
        return f"{line}: {record.details}"
    return f"{line} ({record.seconds:.1f} s)" if record.seconds else line


def fenced(text):
    return f"````text\n{text.rstrip()}\n````"
