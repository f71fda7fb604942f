"""Editing a workflow while its runs wait."""

import dataclasses
import linecache
import textwrap

import pytest

from stepwell import Sleep, Wait, labelled, step, workflow
from stepwell.testing import Runner, assert_compatible, record_release
from tests.workflows.running import echo, go


def define(body, parameters="", names=None, **options):
    source = (
        f"async def flow({parameters}):\n"
        + textwrap.indent(body.replace("; ", "\n"), "    ")
        + "\n"
    )
    linecache.cache["<edited>"] = len(source), None, source.splitlines(True), "<edited>"
    namespace = {"echo": echo, "go": go, "Sleep": Sleep, "Wait": Wait, "labelled": labelled}
    exec(
        compile(source, "<edited>", "exec"),
        namespace := namespace | (names or {}) | {"__name__": __name__},
    )
    return workflow(**options)(namespace["flow"])


def after_edit(old, new, *, sleeps=0):
    """The result of a run that waited through the edit, or why it is suspended."""
    runner = Runner([old])
    runner.start(old(), id="r")
    runner.advance(sleeps)
    runner.restart([new])
    run = runner.run(new, "r")
    is_unserved = bool(run.describe().unserved)
    run.signal(go) if "go" in new.compile().graph.signals else None
    runner.advance(1000)
    if held := run.describe().suspension:
        return held.reason
    assert not is_unserved
    return run.result()


WAITING = "x = await echo(1); await Wait(go); return x"
NAPS = "await Sleep(10); await echo(); await Sleep(20); return 1"
LOOP = "out = []; for n in [1, 2]:;  await Sleep(10);  out.append(n); return out"


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        (
            WAITING,
            "y = 5; x = await echo(y); await Sleep(1); await Wait(go); return await echo(x + 1)",
            2,
        ),
        (WAITING, "x = 7; if x:;  await Wait(go, timeout=9); return x", 1),
        (WAITING, "try:;  await Wait(go); finally:;  x = await echo(3); return x", 3),
        (LOOP, LOOP.replace("[1, 2]", "[7]").replace("append(n)", "append(-n)"), [-1, -2]),
        (NAPS, NAPS.replace("20", "30").replace("return 1", "return 2"), 2),
        (NAPS, "await labelled('new', Sleep(5)); " + NAPS, 1),
        (NAPS, "await Sleep(5); " + NAPS.replace("Sleep(10)", "labelled('sleep', Sleep(10))"), 1),
        ("await Sleep(10); return 1", "await labelled('nap', Sleep(10)); return 2", 2),
    ],
)
def test_other_code_may_change(old, new, result):
    assert after_edit(define(old), define(new)) == result


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (
            NAPS,
            "await Sleep(5); " + NAPS,
            "which await is 'sleep': give that one the label 'sleep'",
        ),
        (NAPS, "await Sleep(20); await echo(); await Sleep(10)", "which await is 'sleep'"),
        (NAPS, "await echo(); await Sleep(10); await Sleep(20)", "which await is 'sleep'"),
        (NAPS, "await echo()", "the await 'sleep'"),
        (WAITING, "y = 2; " + WAITING + " + y", "lacks the local 'y', which the new code reads"),
        (WAITING, "x = 1; for _ in 'ab':;  await Wait(go); return x", "the loop, the `try` or"),
        (
            "x = 1; return [x * 2, await Wait(go)]",
            "x = 1; return [x * 3, await Wait(go)]",
            "expression",
        ),
    ],
)
def test_a_run_is_never_resumed_at_a_guess(old, new, reason, tmp_path):
    assert reason in after_edit(define(old), define(new))
    record_release(define(old), tmp_path)
    with pytest.raises(AssertionError, match="runs would be suspended"):
        assert_compatible(define(new), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"upgrade": lambda old: old | {"y": old["x"] + 1}},
        {"version": "2", "upgrade": {None: lambda _: {"y": 2}}},
    ],
)
def test_an_upgrade_supplies_a_local(options):
    assert after_edit(define(WAITING), define("y = 9; " + WAITING + " + y", **options)) == 3


def test_a_new_parameter_has_its_default():
    assert after_edit(define(WAITING), define(WAITING + " + y", "y: int = 4")) == 5


def test_an_upgrade_does_not_part_what_a_loop_shares():
    body = "rows = [[1], [2]]; for row in rows:;  await Sleep(10);  row.append(0); return rows"
    new = define(body, version="2", upgrade={None: lambda old: old | {"rows": []}})
    assert "whose objects a loop or another local shares" in after_edit(define(body), new)


@pytest.mark.parametrize(
    ("name", "fields", "result"),
    [
        ("Box", [("n", int), ("m", int, 2)], {"n": 1, "m": 2}),
        ("Box", [("n", int), ("m", int)], "Box.m is new and has no default"),
        ("Crate", [("n", int)], "no longer names the class Box"),
    ],
)
def test_the_class_of_a_local_may_gain_fields_with_defaults(name, fields, result):
    body = "box = Box(1); await Wait(go); return vars(box)"
    old = define(
        body,
        names={
            "Box": dataclasses.make_dataclass(
                "Box", [("n", int)], namespace={"__module__": __name__}
            )
        },
    )
    cls = dataclasses.make_dataclass(name, fields, namespace={"__module__": __name__})
    found = after_edit(old, define(body, names={"Box": cls}))
    assert found == result if type(result) is dict else result in found


def test_an_undo_outlasts_edits_around_its_step():
    undone = []
    book = step(name="book", undo=lambda result, n: undone.append((result, n)))(lambda n: -n)
    old = define("await book(1); await book(2); await Wait(go)", names={"book": book})
    new = define("await book(0); await Wait(go); raise KeyError", names={"book": book})
    runner = Runner([old])
    run = runner.start(old())
    runner.restart([new])
    run.signal(go)
    assert (run.describe().status, undone) == ("failed", [(-2, 2), (-1, 1)])


def test_the_fingerprint_knows_no_comments_formatting_or_python():
    one = define(
        "x = f'{1:>3}'; return [x + 'a', await Sleep(1), await Sleep(2),"
        " [await echo(n) for n in (1,)]]"
    )
    other = define(
        '# Why.; x = f"{1:>3}"; ; return [;  x + "a", (await Sleep(1)),;'
        "  await Sleep(0x2), [await echo(n) for n in (1,)]]"
    )
    assert (
        one.fingerprint
        == other.fingerprint
        == "df85addceda187a4b620a66e0849e37206ad7cd79658d719349bd84f9bbef58c"
    )
