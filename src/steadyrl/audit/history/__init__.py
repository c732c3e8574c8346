"""Which commit changed a setting, and the issues that speak of it."""

MAX_WAIT_SECONDS = 300  # for a rate limit, unless the user allows more
