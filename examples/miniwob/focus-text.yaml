page: focus-text
max_turns: 2
