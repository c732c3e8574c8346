# The page states its own goal, and draws a new layout from each seed.
page: click-test
max_turns: 2
