"""lm-eval's result for each sample must be the same over HTTP as on its own transformers backend, in fp32.

The questions are lesson 17's, which a model wrote.
"""

import json

from helpers.bench.prompts import corpus
from helpers.course.scoring.questions import quiz
from tests.clients.support import our_server, run_client

WINDOW = 128
"""Shorter than a passage, so that the perplexity task rolls."""
TOLERANCE = 1e-3
"""In nats, for a whole choice or passage."""
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "passage",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "{{choices[right]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [{"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def check(model, folder):
    write_tasks(folder)
    with our_server(model) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        # lm-eval shortens an API's windows by two tokens.
        settings = f"model={model},base_url={url},max_length={WINDOW + 2},max_retries=1"
        ours = evaluate(folder, "local-completions", f"{settings},tokenizer_backend=huggingface")
    theirs = evaluate(folder, "hf", f"pretrained={model},dtype=float32,max_length={WINDOW}", "--device", "cpu")
    return [failure for task in TASKS for failure in compare(task, ours[task], theirs[task])]


def write_tasks(folder):
    questions = [question._replace(prompt=question.prompt.rstrip())._asdict() for question in quiz()]
    passages = [{"passage": corpus()[start : start + 1000]} for start in (0, 1000, 2000)]
    for task, rows in {"choice": questions[:50], "rolling": passages, "generation": questions[50:70]}.items():
        (folder / f"{task}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": f"{task}.jsonl"}, "test_split": "train"}
        (folder / f"{task}.yaml").write_text(json.dumps({"task": task, **source, **TASKS[task]}))  # JSON is YAML.


def evaluate(folder, backend, settings, *flags):
    """Return each task's score, and the backend's response to each of the task's requests."""
    run_client(
        folder,
        *("lm_eval", "run", "--model", backend, "--model_args", settings, *flags, "--batch_size", "8"),
        *("--include_path", ".", "--tasks", ",".join(TASKS), "--log_samples", "--output_path", backend),
    )
    (results,) = (folder / backend).rglob("results_*.json")
    scores = json.loads(results.read_text(encoding="utf-8"))["results"]
    found = {}
    for task, config in TASKS.items():
        (log,) = (folder / backend).rglob(f"samples_{task}_*.jsonl")
        samples = [json.loads(line) for line in log.read_bytes().splitlines()]
        responses = [response for sample in samples for (response,) in sample["resps"]]
        found[task] = scores[task][config["metric_list"][0]["metric"] + ",none"], responses
    return found


def compare(task, ours, theirs):
    (our_score, our_responses), (their_score, their_responses) = ours, theirs
    pairs = list(zip(our_responses, their_responses, strict=True))
    gaps = [gap(task, *pair) for pair in pairs]
    print(
        f"{task}: {our_score:.6f} over HTTP, and {their_score:.6f} on transformers. "
        f"The largest difference in {len(gaps)} responses is {max(gaps):.2g}."
    )
    wrong = [pair for pair, size in zip(pairs, gaps, strict=True) if not size <= TOLERANCE]
    return [f"In {task}, the server gave {a!r} and transformers gave {b!r}." for a, b in wrong]


def gap(task, ours, theirs):
    """The difference between two loglikelihoods. Texts that differ count as 1, and so do flags for greedy choices."""
    if task == "generation":
        return float(ours != theirs)
    if task == "rolling":
        return abs(float(ours) - float(theirs))
    return abs(float(ours[0]) - float(theirs[0])) + (ours[1] != theirs[1])
