"""One module for each command. The command line imports one only when it is run, to start quickly."""
