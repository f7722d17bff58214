"""What Inductor makes of a plan: its fusions, their order, and the real memory."""
