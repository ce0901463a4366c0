"""Which records come when. Pure: a step's records and positions depend on its state alone."""
