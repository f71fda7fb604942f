from examples.fan_out import Job, count_words, job
from stepwell.testing import Runner


def test_words_are_counted_and_a_bad_file_stops_no_other(tmp_path):
    for number in range(100):
        (tmp_path / f"{number}.txt").write_text("Step by step, step " + "well " * (number < 40))
    (tmp_path / "bad.txt").write_bytes(b"\xff")

    run = Runner([job, count_words]).start(job, Job(str(tmp_path)))
    assert run.result().commonest == (("step", 200), ("by", 100), ("step,", 100))
    assert run.result().unreadable == (str(tmp_path / "bad.txt"),)
    assert len(run.children()) == 101


def test_a_flaky_read_is_retried_in_virtual_time(tmp_path):
    def flaky(file, ctx):
        if ctx.attempt < 3:
            raise OSError("the mount is gone")
        return {"well": 1}

    (tmp_path / "a.txt").touch()
    run = Runner([job], stubs={count_words: flaky}).start(job, Job(str(tmp_path)))
    assert run.describe().waits[0].children.running == 1
    assert run.result().commonest == (("well", 1),)
