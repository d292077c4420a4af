"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from helpers.language_model import LanguageModel
from helpers.serve import openapi
from helpers.serve.completions import Completions
from helpers.serve.dispatcher import Dispatcher
from helpers.serve.errors import Refusal, as_refusal, json_response
from helpers.serve.guards import Guards
from helpers.serve.settings import Settings

ROUTES = "POST /v1/chat/completions or /v1/completions, or GET /v1/models, /health or /metrics"


def create_app(lm: LanguageModel, settings: Settings, is_loopback: bool) -> FastAPI:
    engine = lm.engine(settings.batch_size, settings.token_budget)
    completions = Completions(lm, settings)
    model_card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "decodelab",
        "max_model_len": lm.backend.context_length,
    }

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        dispatcher = Dispatcher(engine, settings.capacity)
        dispatcher.thread.start()
        yield {"dispatcher": dispatcher}
        await asyncio.to_thread(dispatcher.thread.stop)

    # FastAPI's pages of documentation run scripts from other sites, which would then share the server's origin.
    app = FastAPI(title="decodelab", lifespan=lifespan, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(Guards, api_key=settings.api_key, is_loopback=is_loopback)

    @app.post("/v1/chat/completions", openapi_extra=openapi.CHAT)
    async def complete_chat(request: Request) -> Response:
        return await completions.respond(request, request.state.dispatcher, chat=True)

    @app.post("/v1/completions", openapi_extra=openapi.COMPLETION)
    async def complete_text(request: Request) -> Response:
        return await completions.respond(request, request.state.dispatcher, chat=False)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{model:path}", openapi_extra=openapi.MODEL)
    async def describe_model(model: str) -> Response:
        completions.check_name(model)
        return json_response(model_card)

    @app.get("/health")
    async def health(request: Request) -> Response:
        if not request.state.dispatcher.thread.is_alive():
            raise Refusal(500, "The engine's thread has died; restart the server.")
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        return Response(generate_latest(request.state.dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, error: Exception) -> Response:
        return as_refusal(error).response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no {request.method} {request.scope['path']:.100}; {ROUTES}."
        return Refusal(error.status_code, message, headers=error.headers).response()

    return app
