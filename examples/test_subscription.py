from datetime import UTC, datetime, timedelta

from examples.subscription import Subscription, charge, leave, new_card, new_price, subscription
from stepwell.testing import Runner

SINCE = datetime(2030, 1, 31, tzinfo=UTC)


class Bank:
    def __init__(self):
        self.charges, self.declines = {}, False

    def charge(self, customer, cents, key):
        if not self.declines:
            self.charges[key] = cents
            return f"receipt-{len(self.charges)}"
        return None


def subscribe():
    bank = Bank()
    runner = Runner([subscription, charge], resources=bank, now=SINCE)
    return bank, runner, runner.start(subscription, Subscription("ann", 900, SINCE))


def test_twenty_years_with_a_restart_and_a_new_price():
    bank, runner, run = subscribe()
    runner.advance(datetime(2040, 1, 15, tzinfo=UTC))
    runner.restart()
    run.signal(new_price, 1200)
    runner.advance(datetime(2050, 1, 15, tzinfo=UTC))
    run.signal(leave)
    assert list(bank.charges.values()) == [900] * 120 + [1200] * 120
    assert (run.result().months, len(run.result().receipts)) == (240, 12)


def test_a_declined_card_is_chased_for_two_weeks():
    bank, runner, run = subscribe()
    bank.declines = True
    runner.advance(timedelta(days=35))
    bank.declines = False
    run.signal(new_card)
    assert run.describe().state.months == 2
    bank.declines = True
    assert run.result().lapsed
    assert runner.now == datetime(2030, 4, 14, tzinfo=UTC)
