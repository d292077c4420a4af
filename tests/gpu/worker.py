"""A pytest plugin. It runs the tests that no other process has claimed, and records each outcome at once."""

import faulthandler
import gc
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch

from tests.gpu.records import RUNNING, Record


def pytest_addoption(parser):
    parser.addoption("--records", type=Path)
    parser.addoption("--worker", type=int)
    parser.addoption("--test-seconds", type=float)


def pytest_configure(config):
    config.pluginmanager.register(Worker(config.option))


class Worker:
    def __init__(self, options):
        self.folder, self.number, self.test_seconds = options.records, options.worker, options.test_seconds
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.log = os.dup(sys.stderr.fileno())  # pytest redirects stderr itself while a test runs.
        self.record = None

    def pytest_collectreport(self, report):
        if not report.passed:
            Record(report.nodeid, -1, report.outcome, details_of(report), worker=self.number).save(self.folder)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        records = [Record(item.nodeid, position, worker=self.number) for position, item in enumerate(session.items)]
        for record in records:
            record.announce(self.folder)
        for item, record in zip(session.items, records, strict=True):
            if record.claim(self.folder) and not self.run(item, record):
                break  # The runner starts a new process for the remaining tests.
        return True

    def run(self, item, record):
        """Run one test. Return whether this process can run another."""
        self.record = record
        record.outcome = RUNNING
        record.save(self.folder)
        record.outcome = "passed"
        self.start_watchdog()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        self.start_watchdog()  # pytest stops the watchdog when a test fails.
        damage = self.probe_device()
        faulthandler.cancel_dump_traceback_later()
        if damage:
            record.outcome = "failed"
            record.details += f"\nAfter this test, the device no longer worked in its process.\n{damage}"
        record.save(self.folder)
        return not damage

    def start_watchdog(self):
        """This watchdog needs no GIL, so it also ends a process that is waiting for a kernel."""
        faulthandler.dump_traceback_later(self.test_seconds, exit=True, file=self.log)

    def pytest_runtest_logreport(self, report):
        """pytest calls this after a test's setup, its body and its teardown."""
        self.record.seconds += report.duration
        self.record.figures = [value for name, value in report.user_properties if name == "figure"]
        if not report.passed and self.record.outcome != "failed":
            self.record.outcome = report.outcome
            self.record.details = details_of(report)

    def probe_device(self):
        """After an illegal address every CUDA call fails, and after a failed graph capture every random draw does."""
        try:
            torch.rand(1, device=self.device).item()
        except RuntimeError:
            return traceback.format_exc()
        if self.device == "cuda":
            sys.last_value = sys.last_traceback = sys.last_exc = None  # A failed test's frames hold its tensors.
            gc.collect()
            torch.cuda.empty_cache()
        return None


def details_of(report):
    if report.skipped and isinstance(report.longrepr, tuple):
        _file, _line, reason = report.longrepr
        return reason.removeprefix("Skipped: ")
    return "\n".join([report.longreprtext, report.caplog, report.capstderr]).strip()
