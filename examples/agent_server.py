"""The agent behind FastAPI, with its tokens as server-sent events that resume after a reconnect.

From the checkout: `.venv/bin/python -m examples.agent_server`. It has no authentication.
"""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Annotated

import attrs
import uvicorn
from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from examples.agent import FLOWS, Chat, Message, Model, ScriptedModel, agent
from stepwell import Emitted, StepwellError, errors
from stepwell_postgres import AsyncClient, Worker, local_database, migrate
from stepwell_postgres.errors import DatabaseUnavailable

STATUSES = {errors.RunNotFound: 404, errors.InvalidArgument: 422, DatabaseUnavailable: 503}


def make_app(url: str, model: Model) -> FastAPI:
    client = AsyncClient(url)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with client, Worker(url, FLOWS, resources=model):
            yield

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(StepwellError)
    def refuse(_: Request, error: StepwellError) -> JSONResponse:
        return JSONResponse({"code": error.code}, STATUSES.get(type(error), 409))

    @app.put("/chats/{id}")
    async def start(id: str, text: Annotated[str, Body(embed=True)]) -> bool:
        return (await client.start(agent, Chat((Message("user", text),)), id=id)).created

    @app.get("/chats/{id}/questions")
    async def questions(id: str):
        return [attrs.asdict(question) for question in await client.run(agent, id).questions()]

    @app.put("/chats/{id}/questions/{question}")
    async def answer(id: str, question: str, approved: Annotated[bool, Body(embed=True)]) -> bool:
        return await client.run(agent, id).answer(question, approved)

    @app.get("/chats/{id}/events")
    async def events(id: str, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
        run = client.run(agent, id)
        await run.describe()  # A wrong id is a 404 only before the response has begun.

        async def lines() -> AsyncIterator[str]:
            async for token in run.stream(after=last_event_id):
                yield event(token)
            yield "event: end\ndata: null\n\n"

        return StreamingResponse(lines(), media_type="text/event-stream")

    return app


def event(token: Emitted) -> str:
    # A page keeps, for each visit, only the text of the latest execution.
    data = {"visit": token.visit, "execution": token.execution, "text": token.value}
    return f"id: {token.offset}\ndata: {json.dumps(data)}\n\n"


if __name__ == "__main__":
    with local_database(".stepwell/agent") as url:
        migrate(url)
        uvicorn.run(make_app(url, ScriptedModel()))
