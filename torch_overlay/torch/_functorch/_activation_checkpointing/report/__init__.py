"""Finished plans as JSON, for ``activation_memory_report_dir``."""
