"""guidellm must finish every request on both endpoints, with the number of tokens that it asked for."""

import json

from tests.clients.support import our_server, run_client

NUM_REQUESTS, OUTPUT_TOKENS = 32, 16


def check(model, folder):
    failures = []
    with our_server(model) as server:
        for endpoint in ("/v1/chat/completions", "/v1/completions"):
            run_client(
                folder,
                *("guidellm", "run"),
                *("--backend", f"kind=openai_http,target=http://127.0.0.1:{server.port},request_format={endpoint}"),
                *("--tokenizer", f"kind=huggingface_auto,model={model}"),
                *("--profile", "kind=concurrent,streams=8"),
                *("--constraint", f"kind=max_requests,count={NUM_REQUESTS}"),
                *("--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}"),
                *("--output", "kind=json,path=report.json"),
            )
            (benchmark,) = json.loads((folder / "report.json").read_text(encoding="utf-8"))["benchmarks"]
            totals = benchmark["metrics"]["request_totals"]
            lengths = {request["output_tokens"] for request in benchmark["requests"]["successful"]}
            print(f"{endpoint}: {totals}, with replies of {sorted(lengths)} tokens")
            if totals["errored"] or totals["incomplete"] or totals["successful"] != NUM_REQUESTS:
                errors = {request["info"]["error"] for request in benchmark["requests"]["errored"]}
                failures.append(f"Not every request to {endpoint} succeeded. The errors were {errors}.")
            if lengths != {OUTPUT_TOKENS}:
                failures.append(f"Not every reply from {endpoint} had {OUTPUT_TOKENS} tokens.")
    return failures
