"""Divide records that have positions into one stripe per rank, and each stripe into batches.

Ranks on different hosts each compute their own plan, and saved states replay it. So a plan must
not depend on the CPU or on NumPy's version. All code in this package keeps to these rules:

- Sums along an array are taken in integers, where their order cannot matter.
- Floats meet only elementwise +, -, *, / and rounding, which IEEE 754 defines to the last bit.
- Sorts are stable, and randomness comes from `hashed`.
"""

from dataserver_client.planning.plan import METHODS, Plan, plan_batches, plan_rank

__all__ = ["METHODS", "Plan", "plan_batches", "plan_rank"]
