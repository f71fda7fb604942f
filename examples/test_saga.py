from unittest.mock import Mock

import pytest

from examples.saga import Declined, Shop, order, settled
from stepwell import RunCancelled, RunFailed
from stepwell.testing import Runner


@pytest.fixture
def shop():
    shop = Mock(Shop)
    shop.reserve.return_value = "shelf-3"
    shop.charge.return_value = "receipt-1"
    shop.ship.return_value = "parcel-9"
    return shop


def place(shop, webhook=None):
    run = Runner([order], resources=shop).start(order("kettle", 2500))
    if webhook is not None:
        run.signal(settled, webhook)
    return run


def calls(shop):
    return [name for name, _, _ in shop.method_calls]


def test_an_order_ships(shop):
    assert place(shop, webhook=True).result() == "parcel-9"
    assert calls(shop) == ["reserve", "charge", "ship"]


def test_a_declined_card_releases_the_stock_and_refunds_nothing(shop):
    shop.charge.side_effect = Declined("no funds")
    with pytest.raises(RunFailed, match="no funds"):
        place(shop).result()
    assert calls(shop) == ["reserve", "charge", "release"]


@pytest.mark.parametrize(("webhook", "reason"), [(False, "bounced"), (None, "WaitTimeout")])
def test_a_payment_that_bounces_or_never_settles_is_undone(shop, webhook, reason):
    with pytest.raises(RunFailed, match=reason):
        place(shop, webhook).result()  # This waits in virtual time, for three days if it must.
    assert calls(shop) == ["reserve", "charge", "refund", "release"]


def test_hours_of_failed_shipping_are_undone_newest_first(shop):
    shop.ship.side_effect = OSError("no courier")
    with pytest.raises(RunFailed, match="no courier"):
        place(shop, webhook=True).result()
    assert calls(shop) == ["reserve", "charge", *["ship"] * 5, "refund", "release"]
    assert shop.refund.call_args.args[0] == "receipt-1"


def test_a_charge_with_an_unknown_outcome_waits_for_a_person_even_if_cancelled(shop):
    shop.charge.side_effect = ConnectionResetError()
    run = place(shop)
    run.cancel("the customer gave up")
    assert calls(shop) == ["reserve", "charge"]

    assert run.describe().suspension.code == "effect_unknown"
    run.resolve(result="receipt-2", reason="it is on the bank's statement")
    with pytest.raises(RunCancelled):
        run.result()
    assert calls(shop) == ["reserve", "charge", "refund", "release"]
    assert shop.refund.call_args.args[0] == "receipt-2"
