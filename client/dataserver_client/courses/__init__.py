"""The ways in which a loader can go through its dataset. Each gives a Schedule and a Feed."""
