"""How much the property tests try. STEPWELL_STRESS multiplies it, and draws fresh seeds."""

import os

from hypothesis import HealthCheck, Phase, settings

STRESS = int(os.environ.get("STEPWELL_STRESS", "0"))


def examples(count):
    return settings(
        max_examples=count * (STRESS or 1),
        derandomize=not STRESS,
        database=None,
        deadline=None,
        # Shrinking a long story takes minutes, which a mutation run cannot spare.
        phases=[Phase.generate] if os.environ.get("STEPWELL_NO_SHRINK") else list(Phase),
        print_blob=bool(STRESS),
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
    )
