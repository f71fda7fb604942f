"""An agent loop: a model calls tools in parallel, and a person approves the risky one."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal, Protocol

import attrs

from stepwell import (
    END,
    START,
    All,
    Ask,
    Call,
    Context,
    Flow,
    Retry,
    Route,
    activity,
    reducers,
    refs,
)


@attrs.frozen
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str


@attrs.frozen
class ToolCall:
    tool: str
    argument: str


class Model(Protocol):
    def reply(self, messages: Sequence[Message]) -> AsyncIterator[str | ToolCall]:
        """Tokens, and the tools that it wants called."""


class ScriptedModel:
    """A stand-in for a language model."""

    async def reply(self, messages: Sequence[Message]) -> AsyncIterator[str | ToolCall]:
        calls = []
        match sum(message.role == "assistant" for message in messages):
            case 0:
                text = "Let me look that up."
                calls = [ToolCall("find_order", "A-17"), ToolCall("read_policy", "refunds")]
            case 1:
                text, calls = "It qualifies for a refund.", [ToolCall("refund", "A-17")]
            case _:
                text = f"In short: {messages[-1].text}"
        for word in text.split():
            await asyncio.sleep(0.01)
            yield f"{word} "
        for call in calls:
            yield call


@activity(retry=Retry())
async def find_order(id: str) -> Message:
    return Message("tool", f"order {id} arrived broken")


@activity(retry=Retry())
def read_policy(topic: str) -> Message:
    return Message("tool", f"{topic} are given within 30 days")


@activity(effect="once")
def refund(id: str, ctx: Context[Model]) -> Message:
    ctx.publish("refunds", id)
    return Message("tool", f"order {id} is refunded")


TOOLS = {tool.name: tool for tool in (find_order, read_policy, refund)}


@attrs.frozen
class Chat:
    messages: Annotated[tuple[Message, ...], reducers.append()]
    calls: tuple[ToolCall, ...] = ()
    approved: bool = False


F = refs(Chat)
agent = Flow("agent", Chat)
FLOWS = [agent, *TOOLS.values()]


@agent.node(retry=Retry(attempts=5), timeout=120)
async def think(state: Chat, ctx: Context[Model]):
    tokens, calls = [], []
    async for part in ctx.resources.reply(state.messages):
        if isinstance(part, ToolCall):
            calls.append(part)
        else:
            tokens.append(part)
            ctx.emit(part)
    writes = {"messages": [Message("assistant", "".join(tokens))], "calls": tuple(calls)}
    is_risky = any(call.tool == refund.name for call in calls)
    return Route("risky" if is_risky else "tools" if calls else "done", writes)


@agent.node
def approve(state: Chat):
    return Ask("May the agent do this?", into=F.approved, data=[*map(attrs.asdict, state.calls)])


@agent.node
def act(state: Chat):
    return All([Call(TOOLS[call.tool], call.argument) for call in state.calls], into=F.messages)


@agent.node
def decline(state: Chat):
    return {"messages": [Message("tool", "the refund was not approved")]}


agent.edge(START, think)
agent.edge(think, END, on="done")
agent.edge(think, act, on="tools")
agent.edge(think, approve, on="risky")
agent.edge(approve, act, when=F.approved)
agent.edge(approve, decline, otherwise=True)
agent.edge(act, think)
agent.edge(decline, think)
