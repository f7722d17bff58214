"""From an FX graph to its memory model: temporaries, fusion and costs."""
