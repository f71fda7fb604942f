"""Schedules on every driver, and their policies in virtual time."""

import itertools
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import attrs
import pytest

from stepwell import Sleep, Wait, activity, errors
from stepwell.testing import Runner
from tests.support.flows import State, line, result
from tests.support.waiting import until

HOUR = timedelta(hours=1)
BERLIN = ZoneInfo("Europe/Berlin")


def recording(ticks, returned=None, **options):
    return line(lambda state, ctx: ticks.append(ctx.scheduled_at) or returned, **options)


def test_a_schedule_ticks_is_listed_paused_triggered_changed_and_deleted(world):
    ticks = []
    client = world.open(flow := recording(ticks))
    schedule = client.schedule("beat")
    schedule.set(flow, State(3), every=0.1, missed="all", labels={"k": "v"}, priority=4)
    first, feed = schedule.describe(), client.feed()
    while len(client.runs(status="completed", labels={"schedule": "beat", "k": "v"})) < 3:
        feed.recv(30)
    assert (schedule.pause(), schedule.pause()) == (True, False)
    seen = schedule.describe()
    assert (seen.paused, seen.next_tick, seen.input["n"]) == (True, None, 3)
    assert (seen.every, seen.cron) == (timedelta(seconds=0.1), None)
    runs = [client.run(flow, found.id) for found in client.runs()]
    assert ({result(run).n for run in runs}, runs[0].id) == ({3}, seen.last_run)
    ticks.sort()
    assert {b - a for a, b in itertools.pairwise(ticks)} == {first.every}
    assert ticks[-1] == seen.last_tick

    schedule.set("flow", {"n": 4}, cron="@yearly", timezone="Asia/Tokyo")
    assert [(s.name, s.paused, s.cron) for s in client.schedules()] == [("beat", True, "0 0 1 1 *")]
    assert result(schedule.trigger())["n"] == 4
    assert (schedule.resume(), schedule.resume()) == (True, False)
    assert f"{schedule.describe().next_tick:%m-%d %H}" == "12-31 15"
    assert client.scoped("other").schedules() == []
    schedule.delete()
    assert len(client.runs()) == len(runs) + 1
    with pytest.raises(errors.ScheduleNotFound):
        schedule.pause()


@pytest.mark.parametrize(("missed", "count"), [("latest", 1), ("skip", 1), ("all", 4)])
def test_ticks_that_no_worker_saw(world, missed, count):
    client = world.open(flow := line(lambda state: None))
    schedule = client.schedule("s")
    with world.paused():
        schedule.set(flow, State(), every=0.25, missed=missed)
        end = schedule.describe().next_tick + timedelta(seconds=0.75)
        world.reach(end)
    feed = client.feed()
    while (schedule.describe().last_tick or end - HOUR) < end:
        feed.recv(30)
    ticks = [datetime.fromisoformat(run.id.partition("@")[2]) for run in client.runs()]
    # A slow worker may find yet another tick to be the latest.
    assert sum(tick <= end for tick in ticks) in ([count] if missed == "all" else [0, 1])


@pytest.mark.parametrize(
    ("missed", "hours"), [("latest", [30]), ("skip", []), ("all", range(1, 31))]
)
def test_an_outage_by_each_policy(missed, hours):
    ticks = []
    runner = Runner([flow := recording(ticks)])
    began = runner.now
    runner.schedule("s").set(flow, State(), cron="0 * * * *", missed=missed)
    runner.restart([])
    runner.advance(30.5 * HOUR)
    runner.restart([flow])
    assert ticks == [began + n * HOUR for n in hours]


@pytest.mark.parametrize(
    ("overlap", "hours"), [("allow", range(1, 9)), ("skip", [1, 4, 7]), ("wait", [1, 3, 5])]
)
def test_a_run_that_outlasts_its_interval_by_each_policy(overlap, hours):
    ticks = []
    runner = Runner([flow := recording(ticks, Sleep(2.4 * HOUR))])
    began = runner.now
    runner.schedule("s").set(flow, State(), every=HOUR, overlap=overlap)
    runner.advance(8 * HOUR)
    assert ticks == [began + n * HOUR for n in hours]


@pytest.mark.parametrize(
    ("cron", "day", "walls"),
    [
        ("30 2 * * *", (3, 30), ["30 02:30+0100", "31 03:00+0200", "01 02:30+0200"]),
        ("30 2 * * *", (10, 26), ["26 02:30+0200", "27 02:30+0200", "28 02:30+0100"]),
        ("0 9 * * *", (3, 30), ["30 09:00+0100", "31 09:00+0200", "01 09:00+0200"]),
    ],
)
def test_a_daily_tick_comes_once_a_day_when_the_clocks_change(cron, day, walls):
    ticks = []
    runner = Runner([flow := recording(ticks)], now=datetime(2030, *day, tzinfo=BERLIN))
    runner.schedule("s").set(flow, State(), cron=cron, timezone=BERLIN)
    runner.advance(68 * HOUR)
    assert [f"{tick.astimezone(BERLIN):%d %H:%M%z}" for tick in ticks] == walls


def test_an_hourly_tick_comes_in_both_of_a_repeated_hour():
    ticks, began = [], datetime(2030, 10, 26, 22, tzinfo=UTC)
    runner = Runner([flow := recording(ticks)], now=began)
    runner.schedule("s").set(flow, State(), cron="0 * * * *", timezone="Europe/Berlin")
    runner.advance(5 * HOUR)
    assert ticks == [began + n * HOUR for n in range(1, 6)]


def test_setting_it_again_keeps_its_place_and_a_pause_misses_nothing():
    ticks = []
    runner = Runner([flow := recording(ticks)])
    began, schedule = runner.now, runner.schedule("s")
    for _ in range(5):
        schedule.set(flow, State(), every=HOUR, missed="all")
        runner.advance(0.5 * HOUR)
    schedule.pause()
    runner.advance(2 * HOUR)
    schedule.resume()
    runner.advance(HOUR)
    assert ticks == [began + n * HOUR for n in (1, 2, 5)]


def test_ticks_and_triggers_start_the_deployed_version(world):
    @attrs.frozen
    class Wider(State):
        extra: int = 9

    client = world.open(old := line(lambda state: None))
    schedule = client.schedule("s")
    schedule.set(old, State(1), every=0.2)
    schedule.pause()
    world.deploy(new := line(lambda s: None, lambda s: {"total": s.extra + s.n}, state=Wider))
    assert result(schedule.trigger())["total"] == 10
    feed = client.feed()
    schedule.resume()
    while not schedule.describe().last_run:
        feed.recv(30)
    assert result(client.run(new, schedule.describe().last_run)).total == 10


def test_an_input_that_no_longer_fits_is_visibly_suspended_or_upgraded():
    @attrs.frozen
    class Renamed:
        count: int

    runner = Runner([old := line(lambda state: None)])
    runner.schedule("s").set(old, State(1), every=10)
    runner.restart([line(lambda state: None, state=Renamed)])
    runner.advance(10)
    assert [run.status for run in runner.runs()] == ["suspended"]
    upgrade = {"upgrade": lambda state: {"count": state["n"]}}
    runner.restart([new := line(lambda state: None, state=Renamed, settings=upgrade)])
    runner.advance(10)
    assert [runner.run(new, run.id).result() for run in runner.runs()] == [Renamed(1)] * 2


def test_an_activity_can_be_scheduled_with_a_deadline():
    @activity
    def greet(name: str) -> str:
        return f"hello {name}"

    runner = Runner([greet])
    runner.schedule("s").set(greet, "ann", every=10, deadline=5)
    runner.advance(10)
    run = runner.run(greet, "s@2030-01-01T00:00:10Z")
    assert (run.result(), runner.schedules()[0].input) == ("hello ann", "ann")
    assert run.describe().deadline == runner.now + timedelta(seconds=5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cron": "* * * * *", "every": 1},
        {"every": 1, "timezone": "UTC"},
        {"every": 0},
        {"cron": "61 * * * *"},
        {"cron": "0 0 30 2 *"},
        {"cron": "every day"},
        {"cron": 5},
        {"cron": "* * * * *", "timezone": "Mars/Olympus"},
        {"cron": "* * * * *", "timezone": "../../etc/passwd"},
        {"cron": "* * * * *", "timezone": "Europe"},
        {"every": 1, "overlap": "queue"},
        {"every": 1, "missed": None},
    ],
)
def test_a_bad_schedule_is_not_stored(options):
    runner = Runner([flow := line(lambda state: None)])
    with pytest.raises(errors.InvalidArgument):
        runner.schedule("s").set(flow, State(), **options)
    assert runner.schedules() == []


def test_a_trigger_neither_hides_a_running_tick_nor_is_overlapped():
    ticks = []
    runner = Runner([flow := line(lambda s, ctx: ticks.append(ctx.run_id) or Sleep(s.n))])
    schedule = runner.schedule("s")
    for lasts, triggered, pause in [(25, 0, 10), (0, 25, 0)]:
        schedule.set(flow, State(lasts), every=10, overlap="skip")
        runner.advance(pause)
        schedule.set(flow, State(triggered), every=10, overlap="skip")
        schedule.trigger()
        count = len(ticks)
        runner.advance(25)
        assert len(ticks) == count


def test_an_older_worker_leaves_a_newer_versions_input_alone(db):
    @attrs.frozen
    class Newer(State):
        dry: bool = False

    old = line(lambda state: None, settings={"upgrade": lambda state: {"n": state["n"]}})
    new, client = line(lambda state: None, state=Newer), db.client()
    client.schedule("s").set(new, Newer(dry=True), every=0.01)
    db.serve([new])
    db.serve([old])
    until(lambda: len(client.runs()) > 20)
    assert all(result(client.run(new, run.id)).dry for run in client.runs())


def test_a_runner_soon_gives_up_on_a_parked_run_beside_a_schedule():
    flow, beat = line(lambda state: Wait("never")), line(lambda state: None, name="beat")
    flow.signal("never")
    runner = Runner([flow, beat])
    runner.schedule("s").set(beat, State(), every=1)
    with pytest.raises(errors.ResultTimeout):
        runner.start(flow, State()).result()
    assert len(runner.runs(beat, limit=10_000)) < 2000


def test_resuming_keeps_a_tick_that_is_still_ahead_or_was_never_paused():
    ticks = []
    runner = Runner([flow := recording(ticks)])
    began, schedule = runner.now, runner.schedule("s")
    schedule.set(flow, State(), every=HOUR)
    schedule.pause()
    schedule.resume()
    runner.restart([])
    runner.advance(HOUR)
    assert not schedule.resume()
    runner.restart([flow])
    assert ticks == [began + HOUR]


def test_missed_ticks_that_wait_for_each_other_start_one_at_a_time():
    starts = []
    runner = Runner([flow := line(lambda state, ctx: starts.append(ctx.now) or Sleep(600))])
    runner.schedule("s").set(flow, State(), every=HOUR, overlap="wait", missed="all")
    runner.restart([])
    runner.advance(3 * HOUR)
    runner.restart([flow])
    runner.advance(0.9 * HOUR)
    gaps = [(b - a).total_seconds() for a, b in itertools.pairwise(starts)]
    assert len(gaps) == 2
    assert all(600 <= gap <= 660 for gap in gaps)
