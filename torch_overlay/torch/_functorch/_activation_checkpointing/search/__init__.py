"""Plans from a memory model. Nothing of FX. Start reading at ``frontier``."""
