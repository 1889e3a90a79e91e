"""Training through an adapter: the loop, schedules, line searches and scores."""
