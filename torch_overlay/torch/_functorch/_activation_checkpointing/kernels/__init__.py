"""What one op takes and costs: its temporaries, by running it, and its time."""
