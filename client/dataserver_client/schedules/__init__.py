"""Which records come when. Pure: a schedule's answers depend on its arguments alone."""
