"""Jobs that were killed halfway, and what each wrote when it was left to finish."""

import json
import os
import subprocess
import time

from tests.released.support import command_line, decodelab, environment, files_in, pack, unpack, write_json

SAMPLED = "--device cpu --max-new-tokens 24 --batch-size 4 --seed 7 --temperature 0.9"
FLAGS = {
    "plain": f"{SAMPLED} --top-k 50 --top-p 0.95 --min-p 0.01 --repetition-penalty 1.1 --stop day --stop-ids 300",
    "fast": f"{SAMPLED} --fast --draft lookup --template user-bot",
}
ROWS = [
    {"prompt": "Once upon a time"},
    {"id": "greeting", "messages": [{"role": "user", "content": "Hi!"}], "topic": "café"},
    {"question": "A row with no prompt"},
    {"prompt": "Monday, Tuesday, Wednesday, Monday, Tuesday,"},
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who are you?"}]},
] * 8  # A seed gives each copy of a prompt another sample, so resuming has to count the finished copies.


def record(release, scratch):
    os.environ["DECODELAB_NATIVE"] = "0"  # The test compiles nothing.
    model, jobs = unpack(release / "model.zip", scratch / "model"), scratch / "jobs"
    for name, flags in FLAGS.items():
        folder = jobs / name
        folder.mkdir(parents=True)
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS), encoding="utf-8")
        write_json(folder / "flags.json", flags.split())
        command = ["generate", "prompts.jsonl", "--model", model, *flags.split(), "--out"]
        decodelab(*command, "uninterrupted.jsonl", cwd=folder, statuses=(1,))
        (folder / "uninterrupted.jsonl.progress").unlink()
        kill_halfway([*command, "answers.jsonl"], folder / "answers.jsonl")
    del os.environ["DECODELAB_NATIVE"]
    pack(files_in(jobs), release / "jobs.zip")


def kill_halfway(arguments, out):
    def written():
        return out.read_bytes().count(b"\n") if out.exists() else 0

    with subprocess.Popen(command_line(arguments), cwd=out.parent, env=environment()) as job:
        while job.poll() is None and written() < len(ROWS) // 4:
            time.sleep(0.001)
        job.kill()
    assert 0 < written() < len(ROWS), "The job was not caught halfway; record it again."
