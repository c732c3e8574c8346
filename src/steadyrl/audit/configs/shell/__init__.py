"""Works out the commands that a launch script would run, without running any."""
