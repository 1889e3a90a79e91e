"""Reading users' tables and arrays, and the named data sets."""
