"""Pydantic models as values."""

import dataclasses
import enum
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, Optional, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr

from stepwell import END, START, Flow, Wait, errors, reducers, refs
from stepwell.testing import Runner
from stepwell.values import from_stored
from tests.support.flows import line

T = TypeVar("T")


class Tone(enum.StrEnum):
    DRY = "dry"


class Text(BaseModel):
    type: Literal["text"] = "text"
    text: str


class Image(BaseModel):
    type: Literal["image"] = "image"
    data: bytes


class Human(BaseModel):
    role: Literal["user"] = "user"
    id: str
    parts: list[Annotated[Text | Image, Field(discriminator="type")]] = []


class Assistant(BaseModel):
    role: Literal["assistant"] = "assistant"
    id: str
    calls: list[dict[str, Any]] = []


class Everything(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: UUID = Field(default_factory=uuid4)
    user_name: str = Field("", alias="userName")
    score: float = 0
    at: datetime | None = None
    took: timedelta = timedelta(0)
    tags: set[str] = set()
    extras: dict[str, Any] = {}
    inner: Text | None = None
    hidden: int = Field(0, exclude=True)
    price: Annotated[Decimal, pydantic.PlainSerializer(str)] = Decimal(0)
    _cache: int = 0

    @pydantic.computed_field
    def loud(self) -> str:
        return self.user_name.upper()


class Secret(BaseModel):
    key: SecretStr


class Bold(Text):
    pass


class Wrapper(BaseModel, Generic[T]):
    item: T


@pydantic.dataclasses.dataclass
class Positive:
    n: int = Field(1, gt=0)


def holding(annotation):
    state = dataclasses.make_dataclass("Holder", [("x", annotation)])
    return line(lambda state: None, state=state), state


def through(annotation, value):
    flow, state = holding(annotation)
    return Runner([flow]).start(flow, state(value)).result().x


def cached():
    model = Everything()
    model._cache = 1
    return model


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Human, Human(id="1", parts=[Text(text="a"), Image(data=b"b")])),
        (Everything, Everything()),
        (Everything, Everything(userName="a", at=datetime.now(UTC), tags={"a"}, more=[1])),
        (RootModel[list[int]] | int, RootModel[list[int]]([1])),
        (Wrapper[Text], Wrapper[Text](item=Text(text="a"))),
        (Positive, Positive(2)),
    ],
)
def test_a_model_comes_back(annotation, value):
    assert through(annotation, value) == value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Everything(extras={"a": (1,)}), "x.extras['a']: this tuple would come back as a list"),
        (Everything(extras={"a": Tone.DRY}), "x.extras['a']: this Tone would come back as a str"),
        (Everything(at=datetime.now(ZoneInfo("Europe/Paris"))), "x.at: Pydantic would keep the"),
        (Everything(inner=Bold(text="")), "x.inner: this Bold would come back as a Text"),
        (Everything(hidden=1), "x.hidden: this int would come back from Pydantic with another"),
        (cached(), "x._cache: this int"),
        (Secret(key="hunter2"), "x.key: this SecretStr"),
        (RootModel[Any](Tone.DRY), "x.root: this Tone"),
        (Text.model_construct(text=1), "x: PydanticSerializationError"),
    ],
)
def test_a_model_that_would_change_is_refused(value, message):
    with pytest.raises(errors.InvalidValue) as caught:
        through(type(value), value)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "stored", [{"item": {"text": "", "__class__": "os.system"}}, {"item": {}}, {"item": []}, None]
)
def test_damaged_json_is_not_coerced_or_ignored(stored):
    flow, _ = holding(Wrapper[Text])
    with pytest.raises(errors.DecodeError):
        from_stored(flow.compile().state, {"x": stored}, "state")
    with pytest.raises(errors.InvalidValue):
        Runner([flow]).start("flow", {"x": stored})


def test_a_sender_must_give_computed_defaults_only():
    flow, _ = holding(Everything)
    runner = Runner([flow])
    with pytest.raises(errors.InvalidValue, match=r"x\.id: a value is required"):
        runner.start("flow", {"x": {}})
    runner.start("flow", {"x": {"id": str(UUID(int=1)), "took": "PT1S", "price": "1"}}, id="run")
    expected = Everything(id=UUID(int=1), took=timedelta(seconds=1), price=1)
    assert runner.run(flow, "run").result().x == expected


class Early(BaseModel):
    late: "Late"


class Late(BaseModel):
    n: int


def test_a_fingerprint_does_not_depend_on_use_or_spelling():
    before = holding(Early)[0].fingerprint
    Early(late=Late(n=1))
    assert holding(Early)[0].fingerprint == before
    flow, _ = holding(Wrapper[Optional[int]] | Text)  # noqa: UP045
    assert "Wrapper[int | None]" in flow.document["records"][0]["fields"]["x"]["union"]


def test_a_model_that_is_not_fully_known_is_refused_at_compile():
    with pytest.raises(errors.InvalidFlow, match="Broken is not fully defined"):
        holding(pydantic.create_model("Broken", x=("Missing", ...)))[0].compile()
    with pytest.raises(errors.InvalidFlow, match="name a union of models"):
        holding(list[BaseModel])[0].compile()


def test_a_guard_cannot_order_what_only_pydantic_can_read():
    flow, state = holding(Everything)
    flow.edge("n1", END, when=refs(state).x.extras["score"] > 1)
    flow.compile()
    flow.edge("n1", END, when=refs(state).x.price > 1)
    with pytest.raises(errors.InvalidFlow, match="has no order"):
        flow.compile()


def test_an_agent_keeps_a_history_of_several_kinds_of_message():
    message = Annotated[Human | Assistant, Field(discriminator="role")]

    @dataclasses.dataclass
    class Chat:
        messages: Annotated[list[message], reducers.union(by="id")]

    chat = refs(Chat)
    flow = Flow("chat", Chat)
    said = flow.signal("said", into=chat.messages)
    flow.node(lambda state: {"messages": [Assistant(id="2", calls=[{"f": 1}])]}, name="think")
    flow.node(lambda state: {"messages": [Assistant(id="2")]}, name="tools")
    flow.node(lambda state: Wait(said), name="listen")
    flow.edge(START, "think")
    flow.edge("think", "tools", when=chat.messages[-1].calls)
    flow.edge("tools", "listen", when=chat.messages[-1].role == "assistant")
    runner = Runner([flow])
    run = runner.start(flow, Chat([Human(id="1")]), id="run")
    runner.restart()
    runner.run("chat", "run").signal("said", [{"role": "user", "id": "3"}])
    assert run.result().messages == [Human(id="1"), Assistant(id="2"), Human(id="3")]
