"""The code that runs around a compile and around each compiled call."""
